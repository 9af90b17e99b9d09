"""The replay's model of a worker's host memory: which blocks it holds, without their bytes."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from ...protocol.blocks import BlockHash


class VirtualHostTier:
    """Holds up to `capacity` blocks, and evicts the least recently used."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[BlockHash, None] = OrderedDict()  # least recently used first

    def __contains__(self, block: BlockHash) -> bool:
        return block in self._blocks

    def match(self, hashes: Sequence[BlockHash]) -> int:
        """How many of the leading `hashes` it holds."""
        return sum(1 for _ in takewhile(self._blocks.__contains__, hashes))

    def save(self, hashes: Sequence[BlockHash]) -> tuple[list[BlockHash], list[BlockHash]]:
        """Saves a prefix. Returns the net change: the blocks that are new to it, and those that it has evicted."""
        new = dict.fromkeys(block for block in hashes if block not in self._blocks)
        self._blocks |= new
        for block in reversed(hashes):  # so that a prefix outlasts the blocks that depend on it
            self._blocks.move_to_end(block)
        evicted = [self._blocks.popitem(last=False)[0] for _ in range(len(self._blocks) - self._capacity)]
        return [block for block in new if block in self._blocks], [block for block in evicted if block not in new]
