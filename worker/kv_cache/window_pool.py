"""The pool of a cache group with a window, which evicts first the blocks that sequences have only passed through."""

from collections import OrderedDict
from collections.abc import Sequence

from ...protocol.blocks import BlockKey
from .block_pool import BlockId, BlockPool

PASSED_SHARE = 0.25
"""Passed blocks go first only while they are over this share of the cache, so that the latest can still give hits."""


class WindowPool(BlockPool):
    """A cached block is *kept* if it lies in the window before a likely resume point, and otherwise *passed*.

    A long prompt releases many times the pool's size. In one order of eviction, it would push out the windows at which
    every other conversation is to go on.
    """

    def __init__(self, total: int, enable_caching: bool = True) -> None:
        super().__init__(total, enable_caching)
        self._kept: set[BlockId] = set()  # cached or in use
        self._passed: OrderedDict[BlockId, None] = OrderedDict()  # all the other cached ones, oldest first

    def keep(self, keys: Sequence[BlockKey]) -> None:
        """Marks those of the blocks that are here as just used, and as kept until they are evicted."""
        for key in keys:
            if (block := self.find(key)) is not None:
                self._kept.add(block)
                self._passed.pop(block, None)
        self.touch(keys)

    def allocate(self, num_empty: int, reused: Sequence[BlockId] = ()) -> list[BlockId]:
        for block in reused:
            self._passed.pop(block, None)
        return super().allocate(num_empty, reused)

    def free(self, blocks: Sequence[BlockId]) -> None:
        super().free(blocks)
        for block in blocks:
            if block in self._cached and block not in self._kept:
                self._passed[block] = None

    def _take_empty(self) -> BlockId:
        if not self._free and len(self._passed) > PASSED_SHARE * len(self._cached):
            for block in self._passed:
                if block not in self._pins:
                    return self._evict(block)
        return super()._take_empty()

    def _evict(self, block: BlockId) -> BlockId:
        self._kept.discard(block)
        self._passed.pop(block, None)
        return super()._evict(block)
