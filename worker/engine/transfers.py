"""The scheduler's account of KV that moves: which sequences wait for blocks, and which blocks are ready to be saved."""

from collections import deque
from collections.abc import Callable, Mapping

from msgspec import Struct

from ...protocol.blocks import BlockHash, BlockKey, group_of
from ...protocol.generation import AttemptId
from ..kv_cache.allocation import BlockIds, ReqIndex
from ..kv_cache.manager import KVCacheManager
from ..kv_cache.pools import Lease
from .sequence import Sequence


class KVLoadRequest(Struct, frozen=True):
    """Blocks to load from tiers or a peer for one sequence, which computes nothing until `Transfers.end_fetch`."""

    attempt: AttemptId
    address: str | None  # of the peer, if there is one to ask
    hashes: list[BlockKey]
    num_tokens: int  # that the sequence need not compute if it gets them all
    # With windows or a state, the blocks are of use only if all of them come. If some cannot be had, a second load may
    # try a shorter part of this prefix.
    prefix: list[BlockHash] = []
    later_snapshot: BlockKey | None = None  # only the chat's next turn needs it, so it is fetched after the rest


class WrittenPrefix(Struct, frozen=True):
    """Blocks of a sequence, for the tiers to save and perhaps for a peer to fetch early. The most useful come first."""

    hashes: list[BlockKey]
    offer_to: str | None = None
    is_spoilt: bool = False  # they may hold NaN, so the tiers are to evict them instead


class Transfers:
    """Says what to load and to save, and where loaded blocks go. It copies nothing: `BlockCopier` does that.

    This class is for a model with one full cache group, and `GroupTransfers` for any other.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        block_size: int,
        sequences: Mapping[AttemptId, Sequence],
        running: Mapping[Sequence, ReqIndex],
        on_freed: Callable[[], None],
    ) -> None:
        """The mappings are the scheduler's own. `on_freed` tells it that a waiting sequence may fit now."""
        self.is_in_tier: Callable[[BlockHash], bool] | None = None  # set if the worker has tiers
        self.blocks_fetched = 0
        self._kv_cache, self._block_size = kv_cache, block_size
        self._sequences, self._running, self._on_freed = sequences, running, on_freed
        self._loads: dict[Sequence, KVLoadRequest] = {}  # that `take_loads` has yet to hand out
        self._saves: deque[tuple[int, WrittenPrefix]] = deque()  # each is written once so many steps have ended

    def resume_point(self, sequence: Sequence) -> int:
        """The length, in blocks, of the prefix after which a waiting sequence is to resume when it is admitted."""
        return sequence.num_computed_blocks

    def can_supply(self, sequence: Sequence) -> bool:
        """Whether a peer or a tier may take a sequence beyond its hit in the pool."""
        first = sequence.missing_hashes(1)
        return bool(first and (sequence.fetch_from or (self.is_in_tier and self.is_in_tier(first[0]))))

    def queue_load(self, sequence: Sequence) -> None:
        """Has a newly admitted sequence wait for its missing blocks, if a peer or a tier may have them."""
        if self.can_supply(sequence):
            sequence.is_loading, missing = True, sequence.missing_hashes()
            num_tokens = len(missing) * self._block_size
            self._loads[sequence] = KVLoadRequest(sequence.request.attempt, sequence.fetch_from, missing, num_tokens)

    def queue_save(self, sequence: Sequence, after_steps: int, offer_to: str | None = None) -> None:
        """Has `take_saves` return the sequence's computed blocks, once so many steps have ended."""
        if (self.is_in_tier or offer_to) and (hashes := sequence.block_hashes[: sequence.num_computed_blocks]):
            self._saves.append((after_steps, WrittenPrefix(hashes, offer_to)))

    def evict(self, sequence: Sequence) -> None:
        """Takes an ended sequence's blocks out of the pool at once, and out of the tiers after its last save."""
        self._kv_cache.evict(sequence.block_hashes)
        if self.is_in_tier:
            keys = self._kv_cache.prefixes.all_keys(sequence.block_hashes)
            self._saves.append((self._kv_cache.steps_launched, WrittenPrefix(keys, is_spoilt=True)))

    def take_loads(self) -> list[KVLoadRequest]:
        """The fetches that can start now. Each is returned once."""
        ready = [sequence for sequence in self._loads if self._kv_cache.can_load(self._running[sequence])]
        return [self._loads.pop(sequence) for sequence in ready]

    def take_saves(self) -> list[WrittenPrefix]:
        """The prefixes to save or to offer, now that their blocks are written. Each is returned once."""
        saves = []
        while self._saves and self._saves[0][0] <= self._kv_cache.steps_ended:
            saves.append(self._saves.popleft()[1])
        return saves

    def destination(self, attempt: AttemptId, hashes: list[BlockHash]) -> BlockIds | None:
        """Where to write loaded blocks. Returns None if they are not the blocks that the sequence waits for next."""
        sequence = self._sequences.get(attempt)
        if sequence is None or not sequence.is_loading:
            return None
        req_index, start = self._running[sequence], sequence.num_computed_tokens
        if sequence.missing_hashes(len(hashes)) != hashes or not self._kv_cache.can_load(req_index):
            return None
        return self._kv_cache.block_ids(req_index, start, start + len(hashes) * self._block_size)

    def receive(self, attempt: AttemptId, hashes: list[BlockHash], from_peer: bool = True) -> BlockIds | None:
        """Counts loaded blocks as computed, once they are written to their `destination`, which it returns."""
        if block_ids := self.destination(attempt, hashes):
            self._count_loaded(self._sequences[attempt], hashes)
            self.blocks_fetched += len(hashes) if from_peer else 0
        return block_ids

    def end_fetch(self, attempt: AttemptId, retry_blocks: int = 0) -> None:
        """Ends a load, however it went, so the sequence computes what it lacks. Only `GroupTransfers` retries."""
        if sequence := self._sequences.get(attempt):
            self.end_load(sequence)

    def end_load(self, sequence: Sequence) -> None:
        sequence.fetch_from, sequence.is_loading = None, False
        self._loads.pop(sequence, None)

    def allocate_early(self, hashes: list[BlockHash]) -> BlockIds | None:
        """Blocks for KV that is fetched before its request comes. None if there is no room, or no need any more."""
        if self._is_here_or_coming(hashes[0]):
            return None
        return self._kv_cache.allocate_unowned(group_of(hashes[0]), len(hashes), spare=len(self._running))

    def receive_early(self, block_ids: BlockIds, written: list[BlockHash]) -> int:
        """Ends an `allocate_early`, and caches what was `written`, if that is still of use. Returns how many blocks."""
        if written and self._is_here_or_coming(written[0]):
            written = []
        self._kv_cache.free_unowned(block_ids, written)
        self.blocks_fetched += len(written)
        self._on_freed()
        return len(written)

    def unpin(self, lease: Lease) -> bool:
        """As `KVCacheManager.unpin`. A waiting sequence may fit afterwards."""
        self._on_freed()
        return self._kv_cache.unpin(lease)

    def _count_loaded(self, sequence: Sequence, hashes: list[BlockKey]) -> None:
        sequence.skip_to_block(sequence.num_computed_blocks + len(hashes))
        self._kv_cache.cache_blocks(self._running[sequence], sequence.block_hashes, sequence.num_computed_tokens)

    def _is_loading(self, sequence: Sequence, key: BlockKey) -> bool:
        return key in sequence.block_hashes

    def _is_here_or_coming(self, key: BlockKey) -> bool:
        """Whether the block is here already, or a sequence is loading it for itself."""
        return self._kv_cache.holds(key) or any(
            self._is_loading(each, key) for each in self._running if each.is_loading
        )
