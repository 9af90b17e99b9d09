"""What host memory and disk have in common as places to keep blocks beyond the pool."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable

from ...protocol.blocks import BlockHash, group_of
from ...protocol.routing import Tier
from ..kv_cache.wire_sizes import WireSizes


class TierStore(ABC):
    """Keeps blocks by hash, in the wire's layout, and evicts the least recently used. Any thread may call it.

    `in` and `take_changes` never wait for a copy or a disk, so the engine's thread and the event loop may use them.
    """

    name: Tier

    def __init__(self, capacity_bytes: int, sizes: WireSizes) -> None:
        self.capacity_bytes = capacity_bytes  # of KV
        self.sizes = sizes
        self.blocks_loaded = 0  # into the pool; the connector counts them
        self._held: set[BlockHash] = set()
        self._held_by_group: Counter[int] = Counter()
        self._changes: dict[BlockHash, bool] = {}  # True if held now
        self._changes_lock = threading.Lock()

    def __contains__(self, block_hash: BlockHash) -> bool:
        return block_hash in self._held

    @property
    def used_bytes(self) -> int:
        return sum(size * self._held_by_group[group] for group, size in enumerate(self.sizes.by_group))

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """The hashes that have been stored and removed, on balance, since the last call."""
        with self._changes_lock:
            changes, self._changes = self._changes.items(), {}
        return [each for each, held in changes if held], [each for each, held in changes if not held]

    @abstractmethod
    def read(self, hashes: list[BlockHash]) -> memoryview:
        """The KV of the leading blocks of `hashes`, up to the first that is missing or damaged."""

    @abstractmethod
    def write(self, hashes: list[BlockHash], contents: memoryview) -> None: ...

    @abstractmethod
    def touch(self, prefix: list[BlockHash]) -> None:
        """Marks a prefix as just used. Its end will be evicted first, since that is useless without its start."""

    @abstractmethod
    def evict(self, hashes: list[BlockHash]) -> None:
        """Removes those of these blocks that it has."""

    @abstractmethod
    def refresh(self) -> None:
        """Finds what other processes have stored or evicted."""

    def _record(self, hashes: Iterable[BlockHash], held: bool) -> None:
        with self._changes_lock:
            for block_hash in hashes:
                if (block_hash in self._held) != held:
                    (self._held.add if held else self._held.remove)(block_hash)
                    self._held_by_group[group_of(block_hash)] += 1 if held else -1
                    if self._changes.pop(block_hash, None) is None:  # otherwise the two changes cancel out
                        self._changes[block_hash] = held
