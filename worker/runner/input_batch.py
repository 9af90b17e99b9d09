"""A step's inputs as arrays. Those on the device persist between steps, and each step updates them in place."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...protocol.blocks import BLOCK_SIZE
from ..engine.step import Chunk, Limits
from ..kv_cache.manager import NewBlocks
from ..ops import AttentionMetadata, Ops, PagedAttention
from ..ops.arrays import Ints, count_up_to


class ChunkArrays(NamedTuple):
    """A step's chunks, and an array for each of their numbers. So the runner's work takes few operations a chunk."""

    chunks: list[Chunk]
    req_indices: Ints
    counts: Ints  # of tokens
    ends: Ints
    num_samples: Ints

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "ChunkArrays":
        numbers: list[int] = []
        for chunk in chunks:
            numbers += chunk.req_index, chunk.end - chunk.start, chunk.end, chunk.num_samples
        return cls(chunks, *np.array(numbers, np.int32).reshape(-1, 4).T)


class InputBatch:
    """What a forward pass reads on the device: the block tables, a row for each token, and attention's plans.

    Its tensors never move, so a graph can replay over them. Rows that pad a batch use a spare request index and a
    spare block, which are the first past the limits.
    """

    def __init__(self, ops: Ops, limits: Limits, attentions: list[PagedAttention], max_rows: int) -> None:
        """`attentions` has the kernels of each cache group."""
        self._ops, self._attentions = ops, attentions
        zeros = partial(torch.zeros, dtype=torch.int32, device=ops.device)
        self.latest_tokens = zeros(limits.sequences + 1)
        self._tables = zeros(len(attentions), limits.sequences + 1, -(-limits.model_len // BLOCK_SIZE))
        self._tables[:, limits.sequences].fill_(limits.blocks)
        self._plans = [zeros(attention.max_plan_size(max_rows)) for attention in attentions]
        # A row has its token, whether the host knows that token, its position, and its request's index.
        self._padding = np.array([0, True, 0, limits.sequences], np.int32)
        self._rows = zeros(len(self._padding), max_rows)
        self._rows.copy_(ops.upload(self._padding[:, None].copy()))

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
        entries = self._ops.upload(np.array([places, ids], np.int32))
        self._tables.view(-1)[entries[0]] = entries[1]

    def fill(self, batch: ChunkArrays, size: int) -> None:
        """Lays the chunks' tokens out as rows, padded to `size`.

        Each step makes new arrays on the host, since a GPU may have yet to copy those of the step before.
        """
        positions = count_up_to(batch.ends, batch.counts)
        rows = np.empty((len(self._padding), size), np.int32)
        rows[:, len(positions) :] = self._padding[:, None]
        tokens, known, *places = rows[:, : len(positions)]
        places[0][:], places[1][:] = positions, batch.req_indices.repeat(batch.counts)
        known[:] = is_known = np.array([chunk.tokens is not None for chunk in batch.chunks]).repeat(batch.counts)
        tokens[:], tokens[is_known] = 0, [token for chunk in batch.chunks if chunk.tokens for token in chunk.tokens]
        self._rows[:, :size].copy_(self._ops.upload(rows))
        for attention, target in zip(self._attentions, self._plans, strict=True):
            if len(target):
                plan = attention.plan(batch.counts, positions)
                target[: len(plan)].copy_(self._ops.upload(plan))

    def read(self, size: int) -> tuple[Tensor, list[AttentionMetadata]]:
        """The tokens of the first `size` rows, and each cache group's metadata for them."""
        tokens, known, positions, req_indices = self._rows[:, :size].unbind()
        if self._ops.lookahead:
            tokens = torch.where(known.bool(), tokens, self.latest_tokens[req_indices])
        by_group = zip(self._tables.unbind(), self._plans, strict=True)
        return tokens, [AttentionMetadata(positions, req_indices, tables, plan) for tables, plan in by_group]
