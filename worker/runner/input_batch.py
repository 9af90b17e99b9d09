"""The arrays that describe a step's rows. They persist between steps, and each step updates them in place."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...protocol.blocks import BLOCK_SIZE
from ..engine.step import Chunk, Limits, NewRequestData
from ..ops import Ops


class InputBatch:
    """Each running request's block tables, on the device, and the latest step's rows, on the host.

    The rows are [fields, rows]. A token's fields are its id, whether the host knows that id, its position, its
    request's index, and its block in each cache group. Rows that pad a batch use a spare request index and a spare
    block, which are the first past the limits.
    """

    def __init__(self, ops: Ops, limits: Limits) -> None:
        self._ops, groups = ops, limits.cache_groups
        zeros = partial(torch.zeros, dtype=torch.int32, device=ops.device)
        self._tables = zeros(groups, limits.sequences + 1, -(-limits.model_len // BLOCK_SIZE))
        self._tables[:, limits.sequences].fill_(limits.blocks)
        self.block_tables = self._tables.unbind()  # for each group, [requests, blocks]

        most_rows = min(limits.step_tokens, limits.sequences * limits.model_len)
        self._padding = np.array([0, True, 0, limits.sequences, *[limits.blocks] * groups], np.int32)[:, None]
        self._rows = np.zeros((len(self._padding), max([most_rows, *ops.graph_sizes])), np.int32)
        self._fields = [field.data for field in self._rows]  # a memoryview stores one number faster than an array does
        self._ramp = np.arange(self._rows.shape[1], dtype=np.int32)
        self.num_rows = 0

    def add_request(self, new: NewRequestData) -> None:
        for table, blocks in zip(self.block_tables, new.block_ids, strict=True):
            table[new.req_index, : len(blocks)] = self._ops.upload(np.array(blocks, np.int32))

    def fill(self, chunks: list[Chunk]) -> None:
        """Lays the chunks' tokens out as rows, and adds the blocks that they begin to the block tables."""
        tokens, known, positions, req_indices, *group_blocks = self._fields
        new_blocks: list[tuple[int, int, int, int]] = []  # most steps of a lone sequence have none
        row = 0
        for chunk in chunks:
            start, count = chunk.start, chunk.end - chunk.start
            if count == 1:
                tokens[row], known[row] = chunk.tokens[0] if chunk.tokens else 0, chunk.tokens is not None
                positions[row], req_indices[row] = start, chunk.req_index
                for group, blocks in enumerate(chunk.block_ids):
                    group_blocks[group][row] = blocks[0]
            else:
                self._fill_run(row, chunk)
            if -start % BLOCK_SIZE < count:
                new_blocks += _new_blocks(chunk)
            row += count
        self.num_rows = row
        if new_blocks:
            groups, requests, places, ids = self._ops.upload(np.array(new_blocks, np.int32)).unbind(1)
            self._tables[groups, requests, places] = ids

    def upload(self, size: int) -> Tensor:
        """The rows on the device, padded to `size`: [fields, size].

        What goes up is a copy, since the host may fill in the next step while a GPU has yet to take this one.
        """
        if size > self.num_rows:
            self._rows[:, self.num_rows : size] = self._padding
        return self._ops.upload(self._rows[:, :size].copy())

    def _fill_run(self, first_row: int, chunk: Chunk) -> None:
        """Lays out a chunk of several tokens, all of which the host knows."""
        count = chunk.end - chunk.start
        tokens, known, positions, req_indices, *group_blocks = self._rows[:, first_row : first_row + count]
        tokens[:], known[:], req_indices[:] = chunk.tokens, True, chunk.req_index
        np.add(self._ramp[:count], chunk.start, out=positions)
        places = positions // BLOCK_SIZE - chunk.start // BLOCK_SIZE
        for field, blocks in zip(group_blocks, chunk.block_ids, strict=True):
            field[:] = np.array(blocks, np.int32)[places]


def _new_blocks(chunk: Chunk) -> list[tuple[int, int, int, int]]:
    """The group, request index, place in the table and id of each block whose first token is in the chunk."""
    first_place = chunk.start // BLOCK_SIZE
    return [
        (group, chunk.req_index, place, blocks[place - first_place])
        for group, blocks in enumerate(chunk.block_ids)
        for place in range(-(-chunk.start // BLOCK_SIZE), -(-chunk.end // BLOCK_SIZE))
    ]
