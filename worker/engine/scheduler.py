"""Spends a budget of tokens, step after step, on whichever sequences have tokens left to compute.

That one rule gives continuous batching, chunked prefill, prefix reuse and resumption. It has no tensors or sockets.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator
from operator import attrgetter

from msgspec import structs

from ...protocol.generation import AttemptId, Delta, Generate
from ...protocol.model import ModelCard
from ...protocol.routing import Occupancy
from ..kv_cache.manager import KVCacheManager
from .admission import SHORT_QUEUE, Admission
from .drafting import DraftPlanner
from .failure import fail
from .grammar import GrammarMatcher, fill_bitmasks
from .sequence import Sequence
from .step import Bitmasks, Chunk, Limits, ModelRunnerOutput, SchedulerOutput


class Scheduler:
    """Plans steps, and applies their outputs. Each request must fit in the KV cache by itself."""

    def __init__(self, card: ModelCard, limits: Limits) -> None:
        self.kv_cache = KVCacheManager(
            limits.group_blocks,
            card.block_size,
            limits.windows,
            limits.step_tokens,
            card.shares_blocks,
            limits.state_slots,
        )
        self._has_windows = any(limits.windows)
        self.begun: list[AttemptId] = []  # the attempts whose first step is the one just scheduled
        self._card = card
        self._max_step_tokens = limits.step_tokens
        self._sequences: dict[AttemptId, Sequence] = {}  # each is waiting or running
        self._constrained: set[Sequence] = set()  # those that have a grammar
        self._admission = Admission(self.kv_cache, card.block_size, limits, self._sequences)
        self._waiting, self._running = self._admission.waiting, self._admission.running  # only it changes them
        self.transfers = self._admission.transfers
        self._drafts = DraftPlanner(self.kv_cache, self._running, limits, card.vocab_size)
        self._in_flight: deque[dict[Sequence, Chunk]] = deque()
        self._isolated: list[Sequence] = []  # they were running when a step failed; see `rollback`

    @property
    def preemptions(self) -> int:
        return self._admission.preemptions

    def add(self, request: Generate, grammar: GrammarMatcher | None = None) -> None:
        sequence = Sequence(request, self._card, grammar)
        self._admission.add(sequence)
        self._sequences[request.attempt] = sequence
        if grammar:
            self._constrained.add(sequence)

    def cancel(self, attempt: AttemptId) -> None:
        if (sequence := self._sequences.pop(attempt, None)) is None:
            return
        sequence.has_ended = True
        self._constrained.discard(sequence)
        if sequence in self._isolated:
            self._isolated.remove(sequence)
        self._admission.remove(sequence)

    def schedule(self) -> SchedulerOutput | None:
        """The next step, if there is anything to compute. The outputs of earlier steps need not have come."""
        self.begun = []
        if self._in_flight and self._isolated:  # one step at a time, so that a failure points at one sequence
            return None
        held_back = self._drafts.held_back() if self._in_flight else ()
        if self._has_windows:
            self._admission.release_passed_blocks()
        self._admission.make_room_for_decodes()
        if 0 < len(self._waiting) <= SHORT_QUEUE and not self._isolated:
            self._admission.admit_loads()
        chunks, others = ({}, list(self._running)) if self._isolated else self._schedule_decodes(held_back)
        budget = self._token_budget(others) - len(chunks)
        for sequence in self._candidates(others) if budget else ():
            if (count := sequence.num_new_tokens) and not sequence.is_loading and sequence not in held_back:
                if self._has_windows and count > 1:  # a prompt gets its window blocks a step at a time
                    start = sequence.num_computed_tokens
                    count = self.kv_cache.extend_towards(self._running[sequence], start + min(count, budget)) - start
                chunks[sequence] = self._schedule_chunk(sequence, count if count < budget else budget)
                if (budget := budget - count) <= 0:
                    break
        if not chunks:
            return None
        self._drafts.add_drafts(chunks)
        self._in_flight.append(chunks)
        new_blocks = self.kv_cache.begin_step(scheduled := list(chunks.values()))
        new_requests, freed = self._admission.take_changes()
        return SchedulerOutput(new_requests, scheduled, new_blocks, freed, self.kv_cache.newest_state_slots)

    def grammar_bitmasks(self) -> Bitmasks | None:
        """The masks for the newest step's samples, or None while one of them depends on an earlier step's output."""
        bitmasks, newest = {}, self._in_flight[-1]
        for sequence in self._constrained:
            if sequence.grammar and (chunk := newest.get(sequence)) and chunk.num_samples:
                if sequence.num_output_placeholders > 1:
                    return None
                if (bitmask := self._drafts.bitmasks.get(sequence, sequence.grammar_bitmask)) is not None:
                    bitmasks[chunk.req_index] = bitmask
        return bitmasks

    def update_from_output(self, output: ModelRunnerOutput) -> list[Delta]:
        """Applies the output of the oldest step in flight, and returns what it added to each attempt."""
        self.kv_cache.end_step()
        deltas, constrained = [], []
        chunks = self._in_flight.popleft()
        tokens, logprobs = output.tokens, output.logprobs
        for sequence, chunk in chunks.items():
            if sequence.has_ended:  # while the step ran
                continue
            req_index, num_samples = chunk.req_index, chunk.num_samples
            if chunk.prompt_logprob_ids and sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs[chunk.start : chunk.end] = output.prompt_logprobs[req_index]
            if not num_samples:
                continue
            if self._isolated and sequence in self._isolated:
                self._isolated.remove(sequence)
            try:
                accepted = chunk.accepted(tokens[req_index]) if num_samples > 1 else tokens[req_index]
                delta = sequence.append_output(accepted, logprobs.get(req_index) if logprobs else None)
            except Exception as error:
                delta = fail(sequence.request, error, sequence.num_output_tokens)
            deltas.append(delta)
            if delta.finish:
                self.cancel(delta.attempt)
            elif self._constrained and sequence.grammar:
                constrained.append(sequence)
        self._drafts.end_step(chunks, output)
        return deltas + self._update_bitmasks(constrained) if constrained else deltas

    def rollback(self) -> Sequence | None:
        """Takes back the steps in flight, one of which has failed, and preempts every running sequence.

        Those sequences are isolated: each runs alone until it has sampled a token. If the failed step was such a run,
        its sequence is the cause, and is returned.
        """
        lost, self._in_flight = self._in_flight, deque()
        culprit = next((each for each in self._isolated[:1] if each in lost[0]), None)
        if culprit is None:
            self._isolated += [sequence for sequence in self._running if sequence not in self._isolated]
        while self._running:
            self._admission.preempt()
        for chunks in lost:
            for sequence in chunks:
                sequence.num_output_placeholders = 0
        self._drafts.discard_steps()
        self.kv_cache.discard_steps()
        return culprit

    def prefilling(self) -> dict[AttemptId, int]:
        """How many known tokens are left to compute, for each sequence that is not just decoding."""
        return {
            attempt: left
            for attempt, sequence in self._sequences.items()
            if (left := len(sequence.tokens) - sequence.num_computed_tokens) > 1
        }

    def occupancy(self, prefilling: dict[AttemptId, int] | None = None) -> Occupancy:
        """A caller that has just asked for `prefilling` may pass it, which saves a pass over the sequences."""
        prefilling = self.prefilling() if prefilling is None else prefilling
        return Occupancy(
            running=len(self._running),
            waiting=len(self._waiting),
            queued_tokens=sum(prefilling.values()),
            blocks_total=self.kv_cache.num_blocks,
            blocks_in_use=self.kv_cache.num_used_blocks,
            blocks_fetched=self.transfers.blocks_fetched,
            blocks_cached=self.kv_cache.num_cached_blocks,
            blocks_pinned=self.kv_cache.num_pinned_blocks,
            loading_tokens=sum([each.num_new_tokens for each in self._running if each.is_loading]) if prefilling else 0,
            preemptions=self._admission.preemptions,
        )

    def load_at_step_start(self) -> tuple[list[AttemptId], Occupancy]:
        """The prefilling attempts and the occupancy, with the newest step's prompt tokens counted as still queued."""
        queued = Counter(self.prefilling())
        for sequence, chunk in self._in_flight[-1].items():
            if not chunk.is_decode:
                queued[sequence.request.attempt] += chunk.end - chunk.start
        return list(queued), structs.replace(self.occupancy(), queued_tokens=queued.total())

    def _schedule_decodes(self, held_back: Collection[Sequence]) -> tuple[dict[Sequence, Chunk], list[Sequence]]:
        """Plans a row for each running sequence whose last token is in flight. Returns those, and the other sequences.

        This is `_schedule_chunk` for the rows that make up most of a GPU's steps, with less to look up.
        """
        chunks, others = {}, []
        for sequence, req_index in self._running.items():
            if not sequence.num_output_placeholders:
                others.append(sequence)
            elif (end := sequence.num_computed_tokens + 1) < sequence.max_length and sequence not in held_back:
                sequence.num_computed_tokens = end
                sequence.num_output_placeholders += 1
                if len(sequence.block_hashes) > sequence.num_offered_blocks:
                    sequence.num_offered_blocks = self.kv_cache.cache_blocks(req_index, sequence.block_hashes, end)
                chunks[sequence] = Chunk(req_index, end - 1, end, None, 1)
        return chunks, others

    def _candidates(self, running: list[Sequence]) -> Iterator[Sequence]:
        """The sequences that may spend the budget, in order. Waiting ones are admitted as their turn comes."""
        for isolated in self._isolated[:1]:
            if isolated in self._running or self._admission.admit(isolated):
                yield isolated
                return
        yield from sorted(running, key=attrgetter("num_new_tokens"))  # so a prefill never starves a decode
        if not self._isolated:
            yield from self._admission.admit_in_turn()

    def _token_budget(self, running: list[Sequence]) -> int:
        """A step is short during a load from a tier, which would otherwise end early in it and wait for the rest."""
        if len(self._waiting) <= SHORT_QUEUE and any(each.is_loading and not each.fetch_from for each in running):
            return min(len(self._running) + self._max_step_tokens // 4, self._max_step_tokens)
        return self._max_step_tokens

    def _schedule_chunk(self, sequence: Sequence, count: int) -> Chunk:
        """Plans the sequence's next `count` tokens, and a sample if they are its last."""
        req_index, start, tokens = self._running[sequence], sequence.num_computed_tokens, sequence.tokens
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = start
            self.begun.append(sequence.request.attempt)
        sequence.num_computed_tokens = end = start + count
        num_samples = 1 if end == len(tokens) + sequence.num_output_placeholders else 0
        sequence.num_output_placeholders += num_samples
        # A block can be reused as soon as it is planned. Each layer stores a whole step's KV before it attends, so
        # requests that arrive together with one prefix compute it once.
        if len(sequence.block_hashes) > sequence.num_offered_blocks:
            sequence.num_offered_blocks = self.kv_cache.cache_blocks(req_index, sequence.block_hashes, end)
            if count > 1:  # what decoding fills is saved when the sequence ends
                offer_to = None if num_samples else sequence.request.offer_to  # the last part goes with the handover
                self.transfers.queue_save(sequence, self.kv_cache.steps_launched + 1, offer_to)
        scored = None if sequence.prompt_logprobs is None else sequence.request.prompt.tokens[start + 1 : end + 1]
        return Chunk(req_index, start, end, tokens[start:end] or None, num_samples, scored or None)

    def _update_bitmasks(self, sequences: list[Sequence]) -> list[Delta]:
        """Computes each sequence's next grammar mask, and returns the last deltas of any for which that raised."""
        grammars = {sequence: sequence.grammar for sequence in sequences if sequence.grammar}
        fill_bitmasks(list(grammars.values()))
        failures = []
        for sequence, grammar in grammars.items():
            try:
                sequence.grammar_bitmask = grammar.bitmask()
            except Exception as error:
                failures.append(fail(sequence.request, error, sequence.num_output_tokens))
                self.cancel(sequence.request.attempt)
        return failures
