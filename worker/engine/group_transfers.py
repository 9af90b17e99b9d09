"""The scheduler's account of KV that moves, for a model with several cache groups, a window or a state.

With one full group, a sequence advances with each block that it loads. Here it can resume only at a prefix for which
every group's blocks have come. So it is admitted with tables for that prefix, and waits for those that the pool lacks.
"""

from collections.abc import Callable, Mapping

from ...protocol.blocks import BlockKey, group_of
from ...protocol.generation import AttemptId
from ..kv_cache.allocation import BlockIds, ReqIndex
from ..kv_cache.manager import KVCacheManager
from ..kv_cache.prefixes import keys_of
from .sequence import Sequence
from .transfers import KVLoadRequest, Transfers, WrittenPrefix


class GroupTransfers(Transfers):
    """Moves every block of the full groups, and of the others only the windows and snapshots at resume points."""

    def __init__(
        self,
        kv_cache: KVCacheManager,
        block_size: int,
        sequences: Mapping[AttemptId, Sequence],
        running: Mapping[Sequence, ReqIndex],
        on_freed: Callable[[], None],
        requeue: Callable[[Sequence], None],
    ) -> None:
        """`requeue` sends a running sequence back to the head of the queue, to be given other tables."""
        super().__init__(kv_cache, block_size, sequences, running, on_freed)
        self._requeue = requeue

    def resume_point(self, sequence: Sequence) -> int:
        """The longest prefix that the pool, the tiers or the sequence's peer can supply, in blocks.

        A peer is assumed to have the whole prefix, as in a handover. If it does not, `end_fetch` arranges a retry.
        """
        length, reusable = sequence.next_load_blocks, sequence.num_reusable_blocks
        if length is None and sequence.fetch_from:
            length = reusable
            if (prefixes := self._kv_cache.prefixes).has_state:  # the peer has computed all but a generated last token
                length = prefixes.snapshot_before(len(sequence.tokens) - bool(sequence.num_output_tokens))
                length = length if length <= reusable else 0
        elif length is None and self.is_in_tier:
            length = self._kv_cache.longest_hit(sequence.block_hashes[:reusable], self.is_in_tier)
        return max(length or 0, sequence.num_computed_blocks)

    def can_supply(self, sequence: Sequence) -> bool:
        return self.resume_point(sequence) > sequence.num_computed_blocks

    def queue_load(self, sequence: Sequence) -> None:
        req_index, may_retry = self._running[sequence], sequence.next_load_blocks is None
        sequence.next_load_blocks = None
        if missing := self._kv_cache.missing(req_index):
            sequence.is_loading = True
            length, request = self._kv_cache.num_hashed_blocks(req_index), sequence.request
            gain = (length - sequence.num_computed_blocks) * self._block_size
            prefix = sequence.block_hashes[: sequence.num_reusable_blocks] if may_retry else []
            passed = self._passed_snapshot(sequence, length)
            load = KVLoadRequest(request.attempt, sequence.fetch_from, list(missing), gain, prefix, passed)
            self._loads[sequence] = load
        else:
            sequence.fetch_from = None

    def queue_save(self, sequence: Sequence, after_steps: int, offer_to: str | None = None) -> None:
        if not (self.is_in_tier or offer_to) or sequence.is_loading:
            return
        prefixes, hashes = self._kv_cache.prefixes, sequence.block_hashes[: sequence.num_computed_blocks]
        # Snapshots and windows are saved first, since the pool evicts them sooner. They are not offered to a peer,
        # because the sequence will have moved past them by the time it is handed over.
        kept = self._kv_cache.kept_keys(self._running[sequence], hashes) if self.is_in_tier else []
        saves = list(map(WrittenPrefix, kept))
        saves.append(WrittenPrefix([key for group in prefixes.full_groups for key in keys_of(group, hashes)], offer_to))
        self._saves.extend((after_steps, each) for each in saves if each.hashes)

    def destination(self, attempt: AttemptId, hashes: list[BlockKey]) -> BlockIds | None:
        """Where to write loaded blocks, which must be of one group and may come in any order."""
        sequence = self._sequences.get(attempt)
        if sequence is None or not sequence.is_loading or not self._kv_cache.can_load(self._running[sequence]):
            return None
        missing = self._kv_cache.missing(self._running[sequence])
        if not all(key in missing for key in hashes):
            return None
        return self._kv_cache.in_group(group_of(hashes[0]), [missing[key] for key in hashes])

    def end_fetch(self, attempt: AttemptId, retry_blocks: int = 0) -> None:
        """If any block is still missing, the sequence is admitted again, and then loads a prefix of `retry_blocks`."""
        if (sequence := self._sequences.get(attempt)) is None or not sequence.is_loading:
            return
        if self._kv_cache.missing(req_index := self._running[sequence]):
            peer = sequence.fetch_from if retry_blocks else None
            self._requeue(sequence)
            sequence.next_load_blocks, sequence.fetch_from = retry_blocks, peer
        else:
            sequence.skip_to_block(self._kv_cache.num_hashed_blocks(req_index))
            self.end_load(sequence)

    def _passed_snapshot(self, sequence: Sequence, length: int) -> BlockKey | None:
        """The key of its prompt's last snapshot, if a sequence that resumes after `length` blocks is beyond that."""
        prefixes = self._kv_cache.prefixes
        if prefixes.has_state and 0 < (end := prefixes.snapshot_before(len(sequence.request.prompt.tokens))) < length:
            return prefixes.snapshot_key(sequence.block_hashes, end)
        return None

    def _count_loaded(self, sequence: Sequence, hashes: list[BlockKey]) -> None:
        self._kv_cache.fill(self._running[sequence], hashes)

    def _is_loading(self, sequence: Sequence, key: BlockKey) -> bool:
        return key in self._kv_cache.missing(self._running[sequence])
