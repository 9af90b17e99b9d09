"""Moves sequences between the queue and the batch, where each has a slot and KV blocks."""

from collections.abc import Iterator, Mapping
from itertools import islice, takewhile

from msgspec import structs

from ...protocol.generation import AttemptId
from ..kv_cache.manager import KVCacheManager, ReqIndex
from .group_transfers import GroupTransfers
from .policy import FcfsPolicy
from .sequence import Sequence
from .step import Limits, NewRequestData
from .transfers import Transfers

LOADS_AHEAD = 8
"""How many loads may start before their turn, until a sequence is next admitted in turn. So nothing starves."""

SHORT_QUEUE = 8
"""A longer queue means overload. Throughput then counts for more, so no load gets an early start or a short step."""


class Admission:
    """Admits waiting sequences as far as there is room, and preempts running ones when there is too little."""

    def __init__(
        self, kv_cache: KVCacheManager, block_size: int, limits: Limits, sequences: Mapping[AttemptId, Sequence]
    ) -> None:
        self.waiting = FcfsPolicy()
        self.running: dict[Sequence, ReqIndex] = {}  # oldest first
        self.preemptions = 0
        self._kv_cache, self._block_size = kv_cache, block_size
        self._free_indices = list(reversed(range(limits.sequences)))
        self._new_requests: dict[ReqIndex, NewRequestData] = {}  # since the last step
        self._freed: set[ReqIndex] = set()  # since the last step
        self._did_not_fit: Sequence | None = None  # cleared when any block is freed
        self._num_loads_ahead = 0  # since the queue last moved in turn, or was empty
        shared = kv_cache, block_size, sequences, self.running, self._on_freed
        self.transfers = Transfers(*shared) if kv_cache.has_one_full_group else GroupTransfers(*shared, self._requeue)

    def add(self, sequence: Sequence) -> None:
        self._find_cached(sequence)
        self._kv_cache.expect(sequence.block_hashes, len(sequence.request.prompt.tokens), sequence.num_computed_blocks)
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._free(sequence)
        else:
            self.waiting.remove(sequence)

    def take_changes(self) -> tuple[list[NewRequestData], list[ReqIndex]]:
        """The requests that have joined the batch since the last call, and the slots that have been freed."""
        new_requests, self._new_requests = self._new_requests, {}
        freed, self._freed = self._freed, set()
        return list(new_requests.values()), list(freed)

    def admit_in_turn(self) -> Iterator[Sequence]:
        """Admits sequences from the head of the queue, each as it is asked for, until one does not fit."""
        while (sequence := next(self._admissible(), None)) and self.admit(sequence):
            self._num_loads_ahead = 0
            yield sequence
        if not self.waiting:
            self._num_loads_ahead = 0

    def admit(self, sequence: Sequence, spare: int = 0) -> bool:
        """Moves a waiting sequence into the batch, with blocks for all its tokens, if there is room."""
        if not self._free_indices or sequence.num_output_placeholders:
            return False
        if sequence is self._did_not_fit and not self._kv_cache.longest_hit(sequence.missing_hashes(1)):
            # It did not fit last time, no block has been freed since, and no more of it is cached. Skip the lookup,
            # which is linear in its length.
            return False
        self._find_cached(sequence)
        req_index, prefix = self._free_indices[-1], sequence.block_hashes[: self.transfers.resume_point(sequence)]
        # With no block to spare for each of the others, the newcomer would be preempted within a few steps.
        if not self._kv_cache.allocate(
            req_index,
            prefix,
            len(sequence.tokens),
            len(self.running) + spare,
            hashes=sequence.block_hashes,
            num_prompt_tokens=len(sequence.request.prompt.tokens),
        ):
            self._did_not_fit = None if spare else sequence
            return False
        self.waiting.remove(sequence)
        self.running[sequence] = self._free_indices.pop()
        request = structs.replace(sequence.request, generated=sequence.output_tokens)
        self._new_requests[req_index] = NewRequestData(req_index, request)
        sequence.num_offered_blocks = len(prefix)
        sequence.next_release_tokens = (len(prefix) + 1) * self._block_size
        self.transfers.queue_load(sequence)
        return True

    def admit_loads(self) -> None:
        """Admits sequences that begin with a load ahead of their turn, so that their KV moves while others compute.

        One passes others only if that leaves slots and blocks for them.
        """
        while self._num_loads_ahead < LOADS_AHEAD and not self._did_not_fit:
            front = list(islice(self._admissible(), len(self._free_indices)))
            passed = list(takewhile(lambda each: not self._would_load(each), front))
            spare = sum(len(each.block_hashes) + 2 for each in passed)
            if len(passed) == len(front) or not self.admit(front[len(passed)], spare):
                return
            self._num_loads_ahead += 1

    def release_passed_blocks(self) -> None:
        for sequence in [each for each in self.running if each.num_computed_tokens >= each.next_release_tokens]:
            req_index, computed = self.running[sequence], sequence.num_computed_tokens
            sequence.next_release_tokens = (sequence.num_computed_blocks + 1) * self._block_size
            # One that decodes takes a block for each that it releases, which lets no waiting sequence in.
            if self._kv_cache.release_passed(req_index, sequence.block_hashes, computed) > 1:
                self._on_freed()

    def make_room_for_decodes(self) -> None:
        """Gives a block to each running sequence whose next token begins one, preempting others if need be."""
        block_size = self._block_size
        for sequence in [each for each in self.running if each.num_computed_tokens % block_size == 0]:
            while (
                sequence in self.running
                and sequence.num_new_tokens
                and not self._kv_cache.extend(self.running[sequence], sequence.num_computed_tokens + 1)
            ):
                self.preempt()
                self.preemptions += 1

    def preempt(self) -> None:
        self._requeue(self.waiting.choose_preempted(self.running))

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        self.waiting.requeue(sequence)

    def _admissible(self) -> Iterator[Sequence]:
        """The queue in order, passing over any sequence that needs what a running one is about to bring."""
        if not self.waiting or not self._free_indices:
            return
        fetching = [each for each in self.running if each.is_loading]
        arriving = [(each.num_computed_blocks, block) for each in fetching for block in each.missing_hashes(1)]
        arriving += self._kv_cache.coming_hits()
        for each in self.waiting:
            if not any(place < each.num_reusable_blocks and each.block_hashes[place] == h for place, h in arriving):
                yield each

    def _would_load(self, sequence: Sequence) -> bool:
        if sequence.fetch_from or self.transfers.is_in_tier:
            self._find_cached(sequence)
        return self.transfers.can_supply(sequence)

    def _find_cached(self, sequence: Sequence) -> None:
        """Counts a waiting sequence's cached prefix as computed."""
        sequence.skip_to_block(self._kv_cache.longest_hit(sequence.block_hashes[: sequence.num_reusable_blocks]))

    def _free(self, sequence: Sequence) -> None:
        """Takes a sequence out of the batch, and frees its blocks. The full ones stay cached."""
        req_index = self.running[sequence]
        num_hashed = self._kv_cache.cache_blocks(req_index, sequence.block_hashes, sequence.num_computed_tokens)
        self._kv_cache.add_resume_point(req_index, num_hashed)
        self.transfers.queue_save(sequence, after_steps=self._kv_cache.steps_launched)
        self._kv_cache.free(req_index)
        self._free_indices.append(self.running.pop(sequence))
        self._new_requests.pop(req_index, None)
        self._freed.add(req_index)
        self.transfers.end_load(sequence)
        self._on_freed()

    def _on_freed(self) -> None:
        self._did_not_fit = None
