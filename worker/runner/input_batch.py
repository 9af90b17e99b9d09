"""A step's inputs as arrays. Those on the device persist between steps, and each step updates them in place."""

from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...protocol.blocks import BLOCK_SIZE
from ..engine.step import Chunk, Limits
from ..kv_cache.manager import NewBlocks
from ..ops import AttentionMetadata, AttentionPlanner, Ops
from ..ops.arrays import Ints, count_up_to, ints


class ChunkArrays(NamedTuple):
    """A step's chunks, and an array for each of their numbers. So the runner's work takes few operations a chunk."""

    chunks: list[Chunk]
    req_indices: Ints
    counts: Ints  # of tokens
    ends: Ints
    num_samples: Ints

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "ChunkArrays":
        ends = ints([chunk.end for chunk in chunks])
        counts = ends - ints([chunk.start for chunk in chunks])
        req_indices = ints([chunk.req_index for chunk in chunks])
        return cls(chunks, req_indices, counts, ends, ints([chunk.num_samples for chunk in chunks]))


class InputBatch:
    """What a forward pass reads on the device: the block tables, a row for each token, and the mixers' plans.

    Its tensors never move, so a graph can replay over them. Rows that pad a batch use a spare request index and a
    spare block, which are the first past the limits.
    """

    def __init__(self, ops: Ops, limits: Limits, planners: list[AttentionPlanner], max_rows: int) -> None:
        """`planners` has the kernels of each cache group."""
        self._ops, self._planners = ops, planners
        zeros = partial(torch.zeros, dtype=torch.int32, device=ops.device)
        self.latest_tokens = zeros(limits.sequences + 1)
        self._tables = zeros(len(planners), limits.sequences + 1, -(-limits.model_len // BLOCK_SIZE))
        for table, spare_block in zip(self._tables, limits.group_blocks, strict=True):
            table[limits.sequences].fill_(spare_block)
        self._plans = [zeros(planner.max_plan_size(max_rows)) for planner in planners]
        # A row has its token, whether the host knows that token, its position, and its request's index.
        self._padding = np.array([[0], [True], [0], [limits.sequences]], np.int32)
        self._rows = zeros(len(self._padding), max_rows)
        self._rows.copy_(ops.upload(self._padding.copy()))

    def add_blocks(self, new_blocks: list[NewBlocks]) -> None:
        if not new_blocks:
            return
        _, requests, width = self._tables.shape
        places: list[int] = []
        ids: list[int] = []
        for req_index, first_place, block_ids in new_blocks:
            for group, blocks in enumerate(block_ids):
                first = (group * requests + req_index) * width + first_place
                places += range(first, first + len(blocks))
                ids += blocks
        self._tables.put_(self._ops.upload(np.array(places, np.int64)), self._ops.upload(ints(ids)))

    def fill(self, batch: ChunkArrays, size: int, keys_ahead: Ints | None = None) -> None:
        """Lays the chunks' tokens out as rows, padded to `size`. `keys_ahead` is as `ImageInputs.fill` gives it.

        Each step makes new arrays on the host, since a GPU may have yet to copy those of the step before.
        """
        rows, given = self._padding.repeat(size, axis=1), [chunk.tokens for chunk in batch.chunks]
        if any(given):
            positions, req_indices = count_up_to(batch.ends, batch.counts), batch.req_indices.repeat(batch.counts)
            known = np.fromiter(map(bool, given), np.bool_).repeat(batch.counts)
            rows[0, known.nonzero()[0]] = list(chain.from_iterable(filter(None, given)))
            rows[1:, : len(positions)] = known, positions, req_indices
        else:  # each chunk is one token, which is still on the device
            positions, count = batch.ends - np.int32(1), len(given)
            rows[1, :count], rows[2, :count], rows[3, :count] = False, positions, batch.req_indices
        self._rows[:, :size].copy_(self._ops.upload(rows))
        for planner, target in zip(self._planners, self._plans, strict=True):
            if len(target):
                plan = planner.plan(batch.counts, positions if keys_ahead is None else positions + keys_ahead)
                target[: len(plan)].copy_(self._ops.upload(plan))

    def read(self, size: int) -> tuple[Tensor, list[AttentionMetadata]]:
        """The tokens of the first `size` rows, and each cache group's metadata for them."""
        tokens, known, positions, req_indices = self._rows[:, :size].unbind()
        if self._ops.lookahead:
            tokens = torch.where(known.bool(), tokens, self.latest_tokens[req_indices])
        by_group = zip(self._tables.unbind(), self._plans, strict=True)
        return tokens, [AttentionMetadata(positions, req_indices, tables, plan) for tables, plan in by_group]
