"""The index of which workers hold which blocks. Hashes are chained, so a flat map finds prefixes with no tree."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from ..protocol.blocks import (
    ONE_FULL_GROUP,
    SNAPSHOT_BLOCKS,
    BlockHash,
    Windows,
    first_needed,
    key_prefix,
    last_snapshot,
)
from ..protocol.model import ModelCard
from ..protocol.routing import TIERS, Tier
from .table import Column, Row

STRIDE = 16
"""How many blocks a match skips at a time. In a large index, each lookup is a miss in the processor's cache."""

_Holders: TypeAlias = Callable[[BlockHash], int]


class CacheGroups(NamedTuple):
    """What decides which blocks a worker needs in order to resume after a prefix."""

    windows: Windows = ONE_FULL_GROUP
    block_size: int = 0
    state_tokens: float = 0  # if it has a recurrent state: how many tokens' KV is as large as a snapshot

    @classmethod
    def of(cls, card: ModelCard) -> "CacheGroups":
        if not card.has_state:
            return cls(card.windows, card.block_size)
        *paged_bytes, state_bytes = card.wire_bytes
        return cls(card.windows, card.block_size, state_bytes * card.block_size / sum(paged_bytes))

    def once_computed(self, shared: Column, num_blocks: int) -> Column:
        """Where a request of `num_blocks` can resume on workers that are computing its first `shared` blocks."""
        if not self.state_tokens:
            return shared
        return np.minimum(shared - shared % SNAPSHOT_BLOCKS, last_snapshot(num_blocks))


FULL_ATTENTION = CacheGroups()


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

    def holders(self, block: BlockHash) -> int:
        """The mask of the workers that hold a block."""
        return self._shards[block[-1]].get(block, 0)

    def match(self, blocks: Sequence[BlockHash], rows: int) -> Column:
        """For each of the table's `rows`, how many of the leading `blocks` its worker has."""
        return _match(self.holders, blocks, rows)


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


class TieredIndex:
    """A `CacheIndex` of the workers' pools, and one for each kind of tier that any worker has reported."""

    def __init__(self) -> None:
        self._indexes: dict[Tier | None, CacheIndex] = {None: CacheIndex()}  # None stands for the pool

    def update(self, row: Row, tier: Tier | None, stored: list[BlockHash], removed: list[BlockHash]) -> None:
        if tier not in self._indexes:
            self._indexes[tier] = CacheIndex()
        self._indexes[tier].update(row, stored, removed)

    def forget(self, row: Row) -> None:
        for index in self._indexes.values():
            index.forget(row)

    def match(self, blocks: Sequence[BlockHash], rows: int, groups: CacheGroups = FULL_ATTENTION) -> Column:
        """For each of the table's `rows`, after how many of the leading `blocks` its worker's pool can resume."""
        return _match_groups(self._indexes[None].holders, blocks, rows, groups)

    def match_tiers(
        self, blocks: Sequence[BlockHash], rows: int, groups: CacheGroups = FULL_ATTENTION
    ) -> dict[Tier, Column]:
        """For each tier, quickest first, how many leading `blocks` a worker has in it, a quicker tier or its pool.

        A prefix may begin in the pool and go on in a tier, since each evicts by itself.
        """
        holders: _Holders = self._indexes[None].holders
        matches: dict[Tier, Column] = {}
        for tier in TIERS:
            if tier in self._indexes:
                holders = _either(holders, self._indexes[tier].holders)
                matches[tier] = _match_groups(holders, blocks, rows, groups)
        return matches


def _either(first: _Holders, second: _Holders) -> _Holders:
    return lambda block: first(block) | second(block)


def _in_group(holders: _Holders, group: int) -> _Holders:
    prefix = key_prefix(group)
    return (lambda block: holders(prefix + block)) if prefix else holders


def _match_groups(holders: _Holders, blocks: Sequence[BlockHash], rows: int, groups: CacheGroups) -> Column:
    """For each of the table's `rows`, the length of the longest prefix at which every cache group can resume."""
    if groups.windows == ONE_FULL_GROUP and not groups.state_tokens:
        return _match(holders, blocks, rows)
    lengths, windowed = np.full(rows, float(len(blocks))), []
    for group, window in enumerate(groups.windows):
        if window is None:
            lengths = np.minimum(lengths, _match(_in_group(holders, group), blocks, rows))
        else:
            windowed.append((_in_group(holders, group), window))
    snapshot_holders = _in_group(holders, len(groups.windows))
    candidates: defaultdict[int, int] = defaultdict(int)  # by length: workers whose hit is at most that long
    for row in lengths.nonzero()[0].tolist():
        candidates[int(lengths[row])] |= _bit(row)
    hits = np.zeros(rows)
    while candidates and (length := max(candidates)):
        mask = candidates.pop(length)
        if groups.state_tokens:
            held = 0 if length % SNAPSHOT_BLOCKS else snapshot_holders(blocks[length - 1])
            if lacking := mask & ~held:
                candidates[(length - 1) // SNAPSHOT_BLOCKS * SNAPSHOT_BLOCKS] |= lacking
                mask ^= lacking
        for group_holders, window in windowed:
            for place in reversed(range(first_needed(window, length, groups.block_size), length)):
                if not mask:
                    break
                if lacking := mask & ~group_holders(blocks[place]):  # no prefix that includes it can resume
                    candidates[place] |= lacking
                    mask ^= lacking
        if mask:
            hits += length * _count_bits([mask], rows)
    return hits


def _match(holders: _Holders, blocks: Sequence[BlockHash], rows: int) -> Column:
    """For each of the table's `rows`, how many of the leading `blocks` have its worker among their `holders`.

    Workers evict a prefix from its end, so one that has a block nearly always has those before it. A gap inside a
    stride can go unseen, and then costs a recompute.
    """
    if not blocks or not holders(blocks[0]):
        return np.zeros(rows)
    matching = (1 << rows) - 1  # the workers that have every block so far
    stride_masks: list[int] = []  # `matching` after each stride in which no worker drops out
    block_masks: list[int] = []  # `matching` after each block of the other strides
    for start in range(0, len(blocks), STRIDE):
        stride = blocks[start : start + STRIDE]
        if len(stride) == STRIDE and matching & holders(stride[-1]) == matching:
            stride_masks.append(matching)
            continue
        for block in stride:
            block_masks.append(matching := matching & holders(block))
            if not matching:
                break
        if not matching:
            break
    return STRIDE * _count_bits(stride_masks, rows) + _count_bits(block_masks, rows)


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
