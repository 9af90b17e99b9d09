"""Moves sequences between the queue and the batch, where each has a slot and KV blocks."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import chain, islice, takewhile

from msgspec import structs

from ...protocol.generation import AttemptId
from ...protocol.model import ModelCard
from ..kv_cache.allocation import ReqIndex
from ..kv_cache.manager import KVCacheManager
from .adapter_slots import AdapterSlots
from .group_transfers import GroupTransfers
from .policy import FairPolicy, Flow
from .sequence import Sequence
from .step import Limits, NewRequestData
from .transfers import Transfers

LOADS_AHEAD = 8
"""At most this many sequences that load KV may jump the queue between two admissions in turn, so nothing starves."""

SHORT_QUEUE = 8
"""A longer queue means overload. Loads of KV then get no early start and no short steps, which cost throughput."""

TURN_TOKENS = 128
"""Where tenants take turns with a slot, a sequence keeps it for this many new tokens, or an eighth of its length if
that is more. So it makes progress even if each preemption costs it all its KV."""


class Admission:
    """Admits waiting sequences as far as there is room, and preempts running ones when there is too little."""

    def __init__(
        self, kv_cache: KVCacheManager, card: ModelCard, limits: Limits, sequences: Mapping[AttemptId, Sequence]
    ) -> None:
        self.policy: FairPolicy[Sequence] = FairPolicy()
        self.running: dict[Sequence, ReqIndex] = {}  # oldest first
        self.preemptions = 0
        self.adapters = AdapterSlots(card.lora.slots if card.lora else 0, kv_cache)
        self._kv_cache, self._block_size = kv_cache, card.block_size
        self._free_indices = list(reversed(range(limits.sequences)))
        self._new_requests: dict[ReqIndex, NewRequestData] = {}  # since the last step
        self._freed: set[ReqIndex] = set()  # since the last step
        self._did_not_fit: set[Sequence] = set()  # cleared when any block is freed
        self._num_loads_ahead = 0  # since the queue last moved in turn, or was empty
        shared = kv_cache, card.block_size, sequences, self.running, self._on_freed
        self.transfers = Transfers(*shared) if kv_cache.has_one_full_group else GroupTransfers(*shared, self._requeue)

    def add(self, sequence: Sequence) -> None:
        self._find_cached(sequence)
        self._kv_cache.note_arrival(
            sequence.block_hashes, len(sequence.request.prompt.tokens), sequence.num_computed_blocks
        )
        # One that resumes a stream goes before any that has not begun, since its client is reading.
        self.policy.add(sequence, passes=_has_no_output if sequence.num_output_tokens else None)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._free(sequence)
        self._did_not_fit.discard(sequence)
        self.policy.remove(sequence)

    def take_changes(self) -> tuple[list[NewRequestData], list[ReqIndex]]:
        """The requests that have joined the batch since the last call, and the slots that have been freed."""
        new_requests, self._new_requests = self._new_requests, {}
        freed, self._freed = self._freed, set()
        return list(new_requests.values()), list(freed)

    def next_in(self, flow: Flow[Sequence]) -> Sequence | None:
        """The waiting sequence whose turn it is in a flow. None if there is none, or it could get no slot."""
        if not flow.waiting or (not self._free_indices and len(flow.running) == len(self.running)):
            return None
        return next(self._admissible(flow.waiting), None)

    def admit_in_turn(self, sequence: Sequence, spared: Container[Sequence], only_if_owed: bool) -> bool:
        """Admits the head of a flow, preempting for it as the policy allows, though never the `spared`.

        `only_if_owed` means that the free room is being kept for a sequence ahead of this one. This one is then
        admitted only if the policy lets it preempt another.
        """
        if sequence.num_output_placeholders or (only_if_owed and not self._displaceable(sequence, spared)):
            return False
        while not self.admit(sequence):
            if not (displaced := self._displaceable(sequence, spared)):
                return False
            self._displace(displaced)
        self._num_loads_ahead = 0
        return True

    def admit_short(self, flow: Flow[Sequence], is_short: Callable[[Sequence], bool]) -> Sequence | None:
        """Admits a short sequence near the front of a flow, ahead of its turn."""
        front = list(islice(self._admissible(flow.waiting), min(len(self._free_indices), SHORT_QUEUE)))
        return self._admit_past(front, list(takewhile(lambda each: not is_short(each), front)))

    def admit(self, sequence: Sequence, spare: int = 0) -> bool:
        """Moves a waiting sequence into the batch with blocks for all its tokens, if `spare` blocks are left over."""
        if not self._free_indices or sequence.num_output_placeholders:
            return False
        if sequence in self._did_not_fit and not self._kv_cache.longest_hit(sequence.missing_hashes(1)):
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
            if not spare and not self._kv_cache.drafts_hold_slots:
                self._did_not_fit.add(sequence)
            return False
        self._did_not_fit.discard(sequence)
        self.policy.start(sequence)
        self.running[sequence] = self._free_indices.pop()
        request = structs.replace(sequence.request, generated=sequence.output_tokens)
        self._new_requests[req_index] = NewRequestData(req_index, request, self.adapters.acquire(sequence))
        sequence.num_offered_blocks = len(prefix)
        sequence.next_release_tokens = (len(prefix) + 1) * self._block_size
        sequence.turn_end_tokens = len(sequence.tokens) + max(TURN_TOKENS, len(sequence.tokens) // 8)
        self.transfers.queue_load(sequence)
        return True

    def admit_loads(self) -> None:
        """Admits sequences that begin with a load ahead of their turn, so that their KV moves while others compute."""
        if not self.policy:
            self._num_loads_ahead = 0
        while 0 < len(self.policy) <= SHORT_QUEUE and self._num_loads_ahead < LOADS_AHEAD and not self._did_not_fit:
            waiting = chain.from_iterable(flow.waiting for flow in self.policy.flows())
            front = list(islice(self._admissible(waiting), len(self._free_indices)))
            if not self._admit_past(front, list(takewhile(lambda each: not self._would_load(each), front))):
                return
            self._num_loads_ahead += 1

    def plan_adapters(self) -> None:
        """Starts to load the adapters that waiting sequences need, as far as there are slots for them."""
        waiting = chain.from_iterable(flow.waiting for flow in self.policy.flows())
        self.adapters.plan(waiting, lambda each: self.policy.displaceable(each, (), _has_had_turn), self._displace)

    def release_passed_blocks(self) -> None:
        """Frees the blocks that have fallen out of the running sequences' sliding windows."""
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
            if sequence.num_new_tokens:
                self.make_room(sequence, sequence.num_computed_tokens + 1)

    def make_room(self, sequence: Sequence, num_tokens: int) -> None:
        """Gives a running sequence blocks for so many tokens, preempting others or itself if need be."""
        while sequence in self.running and not self._kv_cache.extend(self.running[sequence], num_tokens):
            self.preempt()
            self.preemptions += 1

    def preempt(self) -> None:
        """Sends the running sequence that the policy chooses back to the queue. `preemptions` does not count it."""
        self._requeue(self.policy.choose_preempted(self.running))

    def _displace(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        self.policy.requeue(sequence)

    def _displaceable(self, sequence: Sequence, spared: Container[Sequence]) -> Sequence | None:
        return next(self.policy.displaceable(sequence, spared, _has_had_turn), None)

    def _admit_past(self, front: list[Sequence], passed: list[Sequence]) -> Sequence | None:
        """Admits the sequence that follows the `passed` ones in `front`, if that leaves blocks for those too."""
        spare = sum(len(each.block_hashes) + 2 for each in passed)
        return next((each for each in front[len(passed) :][:1] if self.admit(each, spare)), None)

    def _admissible(self, waiting: Iterable[Sequence]) -> Iterator[Sequence]:
        """The waiting sequences that could start now, in order.

        One is skipped if its adapter is not ready, or if a running sequence is about to cache more of its prefix.
        """
        fetching = [each for each in self.running if each.is_loading or each.awaits_image]
        arriving = [(each.num_computed_blocks, block) for each in fetching for block in each.missing_hashes(1)]
        arriving += self._kv_cache.upcoming_snapshots()
        for each in filter(self.adapters.is_ready_for, waiting):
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
        self.adapters.release(sequence)
        self._free_indices.append(self.running.pop(sequence))
        self._new_requests.pop(req_index, None)
        self._freed.add(req_index)
        sequence.awaits_image = False
        self.transfers.end_load(sequence)
        self._on_freed()

    def _on_freed(self) -> None:
        self._did_not_fit.clear()


def _has_no_output(sequence: Sequence) -> bool:
    return not sequence.num_output_tokens


def _has_had_turn(sequence: Sequence) -> bool:
    return len(sequence.tokens) >= sequence.turn_end_tokens
