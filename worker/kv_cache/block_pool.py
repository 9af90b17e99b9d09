"""Keeps track of one cache group's blocks: which are in use, which are cached under a hash, and which are free."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from ...protocol.blocks import BlockHash

BlockId: TypeAlias = int


class BlockPool:
    """The blocks of one cache group. Each is in use by some requests, cached, or free.

    A copy also pins its blocks. A pinned block is not given out empty, and keeps its place in the order of eviction.
    """

    def __init__(self, total: int, enable_caching: bool = True) -> None:
        """With prefix caching off, blocks get no hash, so none is reused or reported to the router."""
        self.total = total
        self._enable_caching = enable_caching
        self._ref_counts: dict[BlockId, int] = {}  # of the blocks in use
        self._cached: OrderedDict[BlockId, None] = OrderedDict()  # least recently used first
        self._free = list(reversed(range(total)))  # a stack, so memory that was never needed is never touched
        self._block_of: dict[BlockHash, BlockId] = {}
        self._hash_of: dict[BlockId, BlockHash] = {}
        self._pins: Counter[BlockId] = Counter()
        self._changes: dict[BlockHash, bool] = {}  # True if stored, False if removed

    @property
    def in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def pinned(self) -> int:
        return len(self._pins)

    @property
    def available(self) -> int:
        held = sum(block in self._cached for block in self._pins) if self._pins else 0
        return len(self._free) + len(self._cached) - held

    def find(self, block_hash: BlockHash) -> BlockId | None:
        return self._block_of.get(block_hash)

    def match(self, hashes: Iterable[BlockHash]) -> list[BlockId]:
        """The blocks with the leading `hashes`, up to the first that is missing."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def can_allocate(self, num_empty: int, reused: Sequence[BlockId] = (), spare: int = 0) -> bool:
        """Whether `allocate` would leave at least `spare` blocks available."""
        taken = sum(block in self._cached and block not in self._pins for block in reused) if reused else 0
        return num_empty + taken + spare <= self.available

    def allocate(self, num_empty: int, reused: Sequence[BlockId] = ()) -> list[BlockId]:
        """Takes a reference to the `reused` blocks and to some empty ones, evicting cached blocks if none is free."""
        for block in reused:
            self._cached.pop(block, None)
        blocks = [*reused, *[self._take_empty() for _ in range(num_empty)]]
        for block in blocks:
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return blocks

    def cache_block(self, block: BlockId, block_hash: BlockHash) -> None:
        """Offers a full block for reuse. If another block has that hash already, this one stays private."""
        if self._enable_caching and block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._record_change(block_hash, stored=True)

    def free(self, blocks: Sequence[BlockId]) -> None:
        """Drops a reference to each block. With its last reference, a block becomes cached if it has a hash."""
        # Last first, so that a prefix is evicted after the blocks that are useless without it.
        for block in reversed(blocks):
            if remaining := self._ref_counts.pop(block) - 1:
                self._ref_counts[block] = remaining
            elif block in self._hash_of:
                self._cached[block] = None
            elif block not in self._pins:
                self._free.append(block)

    def touch(self, hashes: Sequence[BlockHash]) -> None:
        """Marks those of the blocks that are cached as just used, in the order in which `free` would."""
        for block in map(self._block_of.get, reversed(hashes)):
            if block is not None and block in self._cached:
                self._cached.move_to_end(block)

    def pin(self, blocks: Iterable[BlockId]) -> None:
        """Holds blocks that are in use or cached, until as many calls of `unpin`."""
        self._pins.update(blocks)

    def unpin(self, blocks: Iterable[BlockId]) -> None:
        for block in blocks:
            if remaining := self._pins.pop(block) - 1:
                self._pins[block] = remaining
            elif block not in self._ref_counts and block not in self._cached:
                self._free.append(block)

    def discard(self, blocks: Iterable[BlockId]) -> None:
        """Evicts those of the blocks that are cached, because their contents cannot be trusted."""
        for block in blocks:
            if block in self._cached:
                self._evict(block)
                if block not in self._pins:
                    self._free.append(block)

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The hashes that have been stored and removed, on balance, since the last call."""
        changes, self._changes = self._changes.items(), {}
        return [each for each, stored in changes if stored], [each for each, stored in changes if not stored]

    def _take_empty(self) -> BlockId:
        if self._free:
            return self._free.pop()
        return self._evict(next(block for block in self._cached if block not in self._pins))

    def _evict(self, block: BlockId) -> BlockId:
        del self._cached[block]
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._record_change(block_hash, stored=False)
        return block

    def _record_change(self, block_hash: BlockHash, stored: bool) -> None:
        if self._changes.pop(block_hash, None) is None:  # otherwise the two changes cancel out
            self._changes[block_hash] = stored
