"""Keeps track of the blocks of KV: which are held, which are cached under a hash, and which are free."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from ...protocol.blocks import BlockHash

BlockId: TypeAlias = int


class BlockPool:
    """Each block is in exactly one state: held by some sequences, cached, or free."""

    def __init__(self, total: int, block_size: int, shares: bool = True) -> None:
        """A pool that `shares` nothing seals nothing, and so never matches, caches or publishes a block."""
        self.total = total
        self.block_size = block_size
        self._shares = shares
        self._holders: dict[BlockId, int] = {}
        self._cached: OrderedDict[BlockId, None] = OrderedDict()  # least recently used first
        self._free = list(reversed(range(total)))  # a stack, so memory that was never needed is never touched
        self._block_of: dict[BlockHash, BlockId] = {}
        self._hash_of: dict[BlockId, BlockHash] = {}
        self._changes: dict[BlockHash, bool] = {}  # True if stored, False if removed

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def match(self, hashes: Iterable[BlockHash]) -> list[BlockId]:
        """The blocks with the leading `hashes`, up to the first that is missing."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def claim(self, fresh: int, reused: Sequence[BlockId] = (), spare: int = 0) -> list[BlockId] | None:
        """Holds the `reused` blocks and `fresh` empty ones, unless that would leave fewer than `spare` available."""
        if fresh + sum(block in self._cached for block in reused) + spare > self.available:
            return None
        for block in reused:
            self._cached.pop(block, None)
        blocks = [*reused, *(self._take_empty() for _ in range(fresh))]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def seal(self, block: BlockId, block_hash: BlockHash) -> None:
        """Offers a full block for reuse. If another block has the same contents, this one stays private."""
        if self._shares and block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._note(block_hash, stored=True)

    def release(self, blocks: Sequence[BlockId]) -> None:
        # Last first, so that a prefix is evicted after the blocks that are useless without it.
        for block in reversed(blocks):
            if remaining := self._holders.pop(block) - 1:
                self._holders[block] = remaining
            elif block in self._hash_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def discard(self, blocks: Iterable[BlockId]) -> None:
        """Frees those of the blocks that are cached, since their contents cannot be trusted."""
        for block in blocks:
            if block in self._cached:
                self._free.append(self._evict(block))

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The hashes that have been stored and removed, on balance, since the last call."""
        changes, self._changes = self._changes.items(), {}
        return [each for each, stored in changes if stored], [each for each, stored in changes if not stored]

    def _take_empty(self) -> BlockId:
        return self._free.pop() if self._free else self._evict(next(iter(self._cached)))

    def _evict(self, block: BlockId) -> BlockId:
        del self._cached[block]
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._note(block_hash, stored=False)
        return block

    def _note(self, block_hash: BlockHash, stored: bool) -> None:
        if self._changes.pop(block_hash, None) is None:  # otherwise the two changes cancel out
            self._changes[block_hash] = stored
