"""The cache index: who holds which blocks. Hashes are chained, so a flat map finds prefixes and no tree is needed."""

import heapq
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ..protocol.blocks import BlockHash

Holder = TypeVar("Holder", bound=Hashable)


class _Holding(NamedTuple):
    slot: int
    bit: int  # 1 << slot, made once and shared by all the blocks that have no other holder
    blocks: set[BlockHash]


class BlockIndex(Generic[Holder]):
    """Each holder has a slot, and each block a mask with the bits of its holders' slots.

    So matching costs one lookup and one AND for each block of the prompt, however many holders share it, and
    forgetting a holder visits only that holder's blocks.
    """

    def __init__(self) -> None:
        self._masks: dict[BlockHash, int] = {}  # never 0
        self._holdings: dict[Holder, _Holding] = {}
        self._holder_in: dict[int, Holder] = {}  # by slot
        self._vacant_slots: list[int] = []  # a heap: reusing the lowest keeps the masks short

    def __len__(self) -> int:
        """How many distinct blocks are held."""
        return len(self._masks)

    def add(self, holder: Holder, blocks: Sequence[BlockHash]) -> None:
        _, bit, held = self._holdings.get(holder) or self._seat(holder)
        held.update(blocks)
        masks = self._masks
        for block in blocks:
            mask = masks.get(block)
            masks[block] = mask | bit if mask else bit

    def remove(self, holder: Holder, blocks: Iterable[BlockHash]) -> None:
        _, bit, held = self._holdings[holder]
        for block in held.intersection(blocks):
            held.remove(block)
            if mask := self._masks.pop(block) ^ bit:
                self._masks[block] = mask

    def forget(self, holder: Holder) -> None:
        if holding := self._holdings.get(holder):
            self.remove(holder, holding.blocks)
            del self._holdings[holder], self._holder_in[holding.slot]
            heapq.heappush(self._vacant_slots, holding.slot)

    def match(self, blocks: Sequence[BlockHash]) -> dict[Holder, int]:
        """How many of the leading `blocks` each holder has without a gap. Those with none are left out."""
        lengths: dict[Holder, int] = {}
        unbroken = self._masks.get(blocks[0], 0) if blocks else 0
        for length, block in enumerate(blocks):
            if not unbroken:
                break
            remaining = unbroken & self._masks.get(block, 0)
            if remaining != unbroken:
                lengths |= dict.fromkeys(self._holders(unbroken ^ remaining), length)
                unbroken = remaining
        return lengths | dict.fromkeys(self._holders(unbroken), len(blocks))

    def _seat(self, holder: Holder) -> _Holding:
        slot = heapq.heappop(self._vacant_slots) if self._vacant_slots else len(self._holdings)
        self._holder_in[slot] = holder
        self._holdings[holder] = _Holding(slot, 1 << slot, set())
        return self._holdings[holder]

    def _holders(self, mask: int) -> list[Holder]:
        holders = []
        while mask:
            slot = mask.bit_length() - 1
            holders.append(self._holder_in[slot])
            mask ^= 1 << slot
        return holders
