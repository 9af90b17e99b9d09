"""The index of which workers hold which blocks. Hashes are chained, so a flat map finds prefixes with no tree."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, reduce

import numpy as np

from ..protocol.blocks import BlockHash
from .table import Column, Row

STRIDE = 16
"""How many blocks a match skips at a time. In a large index, each lookup is a miss in the processor's cache."""


class BlockIndex:
    """Maps each block's hash to a mask, with a bit for the row of each worker that holds the block.

    A match therefore costs the same however many workers share the prompt.
    """

    def __init__(self) -> None:
        # Sharded by a hash's last byte: a dict is rebuilt as keys come and go, which takes a second for millions.
        self._shards: list[dict[BlockHash, int]] = [{} for _ in range(256)]

    def __len__(self) -> int:
        """How many distinct blocks are held."""
        return sum(map(len, self._shards))

    def add(self, row: Row, blocks: Iterable[BlockHash]) -> None:
        shards, bit = self._shards, _bit(row)
        for block in blocks:
            if (mask := shards[block[-1]].setdefault(block, bit)) is not bit:
                shards[block[-1]][block] = mask | bit

    def remove(self, row: Row, blocks: Iterable[BlockHash]) -> None:
        shards, bit = self._shards, _bit(row)
        for block in blocks:
            if (mask := shards[block[-1]].pop(block, bit)) != bit:
                shards[block[-1]][block] = mask & ~bit

    def match(self, blocks: Sequence[BlockHash], rows: int) -> Column:
        """For each of the table's `rows`, how many of the leading `blocks` its worker has.

        Workers evict a prefix from its end, so one that has a block nearly always has those before it. A gap inside
        a stride can go unseen, and then costs a recompute.
        """
        shards = self._shards
        if not blocks or blocks[0] not in shards[blocks[0][-1]]:
            return np.zeros(rows)
        unbroken = (1 << rows) - 1  # the workers that have every block so far
        leaps: list[int] = []  # that mask, for each stride that none of them drops out in
        steps: list[int] = []  # and for each block of the other strides
        for start in range(0, len(blocks), STRIDE):
            stride = blocks[start : start + STRIDE]
            if len(stride) == STRIDE and unbroken & shards[stride[-1][-1]].get(stride[-1], 0) == unbroken:
                leaps.append(unbroken)
                continue
            for block in stride:
                steps.append(unbroken := unbroken & shards[block[-1]].get(block, 0))
                if not unbroken:
                    break
            if not unbroken:
                break
        return STRIDE * _count_bits(leaps, rows) + _count_bits(steps, rows)


class CacheIndex(BlockIndex):
    """A `BlockIndex` that also lists each worker's blocks, so that forgetting a worker needs no full search."""

    def __init__(self) -> None:
        super().__init__()
        # Not sets, which are larger, and which the garbage collector would walk through while requests wait.
        self._held: defaultdict[Row, dict[BlockHash, None]] = defaultdict(dict)

    def update(self, row: Row, stored: list[BlockHash], removed: list[BlockHash]) -> None:
        held = self._held[row]
        held |= dict.fromkeys(stored)
        for block in removed:
            held.pop(block, None)
        self.add(row, stored)
        self.remove(row, removed)

    def forget(self, row: Row) -> None:
        self.remove(row, self._held.pop(row, ()))


@cache  # so that all the blocks held by this worker alone share one int object
def _bit(row: Row) -> int:
    return 1 << row


def _count_bits(masks: list[int], rows: int) -> Column:
    """For each row, how many of the masks have its bit, given that no mask adds a bit to the one before.

    The counts are found one binary digit at a time, for all rows at once. For example, a row's count has the digit 4
    if its bit is set in an odd number of the 4th, 8th, 12th and later such masks.
    """
    if not masks or not masks[0]:
        return np.zeros(rows)
    digits, width = [1 << power for power in range(len(masks).bit_length())], rows // 8 + 1
    planes = b"".join([reduce(operator.xor, masks[digit - 1 :: digit]).to_bytes(width, "little") for digit in digits])
    bits = np.unpackbits(np.frombuffer(planes, np.uint8).reshape(-1, width), axis=1, count=rows, bitorder="little")
    counts: Column = np.einsum("d,dr->r", np.array(digits, float), bits)
    return counts
