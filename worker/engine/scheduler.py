"""Spends a budget of tokens, step after step, on whichever sequences have tokens left to compute.

That one rule gives continuous batching, chunked prefill, prefix reuse and resumption. It has no tensors or sockets.
"""

from collections import Counter, deque
from collections.abc import Collection

from ...protocol.generation import AttemptId, Delta, FinishReason, Generate
from ...protocol.model import ModelCard
from ...protocol.routing import Occupancy, TenantLoad
from ..kv_cache.manager import KVCacheManager
from .adapter_slots import AdapterLoad
from .admission import SHORT_QUEUE, Admission
from .drafting import DraftPlanner
from .failure import fail
from .grammar import GrammarMatcher, fill_bitmasks
from .image_runs import ImageEncoder
from .images import ImagePlanner
from .prefill import PrefillPlanner
from .report import tenant_loads
from .sequence import Sequence
from .step import Bitmasks, Chunk, Limits, ModelRunnerOutput, SchedulerOutput


class Scheduler:
    """Plans steps, and applies their outputs. Each request must fit in the KV cache by itself."""

    def __init__(self, card: ModelCard, limits: Limits, image_encoder: ImageEncoder | None = None) -> None:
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
        if image_encoder and image_encoder.is_bidirectional:  # a chunk may go past the budget to finish an image
            self._max_step_tokens -= image_encoder.max_run_tokens - 1
        self._sequences: dict[AttemptId, Sequence] = {}  # each is waiting or running
        self._constrained: set[Sequence] = set()  # those that have a grammar
        self._admission = Admission(self.kv_cache, card, limits, self._sequences)
        self._policy, self._running = self._admission.policy, self._admission.running
        self.transfers, self.adapters = self._admission.transfers, self._admission.adapters
        self._drafts = DraftPlanner(self.kv_cache, self._running, limits, card.vocab_size)
        self.images = ImagePlanner(image_encoder, self._running) if image_encoder else None
        self._prefills = PrefillPlanner(self._admission, limits.step_tokens, self._schedule_prompt, self._prompt_cost)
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

    def schedule(self, paced_tokens: int | None = None) -> SchedulerOutput | None:
        """The next step, if there is anything to compute. The outputs of earlier steps need not have come.

        `paced_tokens` is how many tokens can be computed in the time that a decoding sequence should have to wait.
        With a step or without, `images` may then have work, which must be done before the next call.
        """
        self.begun = []
        if self.images:
            self.images.begin_step()
        if self._in_flight and self._isolated:  # one step at a time, so that a failure points at one sequence
            return None
        if self.adapters and not self._isolated:  # so an isolated sequence's adapter stays in its slot
            self._admission.plan_adapters()
        held_back = self._drafts.held_back() if self._in_flight else ()
        if self._has_windows:
            self._admission.release_passed_blocks()
            self._make_room_for_images()
        self._admission.make_room_for_decodes()
        chunks = self._schedule_isolated() if self._isolated else self._schedule_all(held_back, paced_tokens)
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
                if delta.failure:  # a weight of 0 times NaN is NaN, so even the KV before the cause may be spoilt
                    self.transfers.evict(sequence)
            elif self._constrained and sequence.grammar:
                constrained.append(sequence)
        self._drafts.end_step(chunks, output)
        return deltas + self._update_bitmasks(constrained) if constrained else deltas

    def end_adapter_load(self, load: AdapterLoad, fault: str | None) -> list[Delta]:
        """Lets an adapter's sequences run or, if there is a `fault`, returns their last deltas."""
        self.adapters.end_load(load, succeeded=fault is None)
        if fault is None:
            return []
        deltas = [
            Delta(attempt, sequence.num_output_tokens, [], finish=FinishReason.ERROR, fault=fault)
            for attempt, sequence in self._sequences.items()
            if sequence.request.prompt.adapter == load.adapter
        ]
        for delta in deltas:
            self.cancel(delta.attempt)
        return deltas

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
            waiting=len(self._policy),
            queued_tokens=sum(prefilling.values()),
            blocks_total=self.kv_cache.num_blocks,
            blocks_in_use=self.kv_cache.num_used_blocks,
            blocks_fetched=self.transfers.blocks_fetched,
            blocks_cached=self.kv_cache.num_cached_blocks,
            blocks_pinned=self.kv_cache.num_pinned_blocks,
            loading_tokens=sum([each.num_new_tokens for each in self._running if each.is_loading]) if prefilling else 0,
            preemptions=self._admission.preemptions,
            adapters=self.adapters.adapters,
            adapter_slots_in_use=self.adapters.num_in_use,
            draft_tokens=self._drafts.num_draft_tokens,
            accepted_draft_tokens=self._drafts.num_accepted_tokens,
        )

    def tenant_loads(self, prefilling: dict[AttemptId, int]) -> list[TenantLoad]:
        return tenant_loads(self._policy, self._sequences, prefilling)

    def prefilling_at_step_start(self) -> dict[AttemptId, int]:
        """Like `prefilling`, with the newest step's prompt tokens counted as still queued."""
        queued = Counter(self.prefilling())
        for sequence, chunk in self._in_flight[-1].items():
            if not chunk.is_decode:
                queued[sequence.request.attempt] += chunk.end - chunk.start
        return queued

    def _schedule_all(self, held_back: Collection[Sequence], paced_tokens: int | None) -> dict[Sequence, Chunk]:
        """Keeps a token of the budget for each sequence that decodes, and spends the rest on prompts.

        Prompts are planned first, since one may take the slot of a sequence that would have decoded.
        """
        self._admission.admit_loads()
        in_flight = [each for each in self._running if each.num_output_placeholders]
        others = [each for each in self._running if not each.num_output_placeholders]
        budget = max(self._token_budget(others, paced_tokens) - len(in_flight), 0)
        ready = [each for each in others if not each.is_loading and each not in held_back]
        decoding = [each for each in ready if each.num_new_tokens == 1][:budget]
        prefilling = [each for each in ready if each.num_new_tokens > 1]
        prompts = self._prefills.plan(prefilling, budget - len(decoding)) if prefilling or self._policy else {}
        chunks = self._schedule_decodes(in_flight, held_back)
        for each in decoding:  # any of them may have been preempted meanwhile, and even admitted again
            if each in self._running and each not in prompts and not each.is_loading:
                chunks[each] = self._schedule_chunk(each, 1)
        if chunks := chunks | prompts:
            self._policy.end_step(unfinished=[each for each in (*prefilling, *prompts) if each.num_new_tokens > 1])
        return chunks

    def _schedule_isolated(self) -> dict[Sequence, Chunk]:
        """Plans the first isolated sequence alone or, until there is room for it, those that are running."""
        first = self._isolated[0]
        if first in self._running or self._admission.admit(first):
            ready = [] if first.is_loading else [first]
        else:
            ready = [each for each in self._running if not each.is_loading]
        chunks: dict[Sequence, Chunk] = {}
        budget = self._max_step_tokens
        for each in ready:
            if budget > 0:
                chunk, spent = self._schedule_prompt(each, min(max(self._max_step_tokens // len(ready), 1), budget))
                chunks |= {each: chunk} if chunk else {}
                budget -= spent
        return chunks

    def _schedule_decodes(self, in_flight: list[Sequence], held_back: Collection[Sequence]) -> dict[Sequence, Chunk]:
        """Plans a row for each of these sequences, whose last tokens are in flight, if it is still running.

        This is `_schedule_chunk` for the rows that make up most of a GPU's steps, with less to look up.
        """
        chunks, running = {}, self._running
        for sequence in in_flight:
            req_index, end = running.get(sequence), sequence.num_computed_tokens + 1
            if req_index is not None and end < sequence.max_length and sequence not in held_back:
                sequence.num_computed_tokens = end
                sequence.num_output_placeholders += 1
                if len(sequence.block_hashes) > sequence.num_offered_blocks:
                    sequence.num_offered_blocks = self.kv_cache.cache_blocks(req_index, sequence.block_hashes, end)
                chunks[sequence] = Chunk(req_index, end - 1, end, None, 1)
        return chunks

    def _token_budget(self, running: list[Sequence], paced_tokens: int | None) -> int:
        """The most tokens in the next step. Whatever decodes in it, prompts keep at least an eighth of a full one.

        A step is short during a load from a tier, which would otherwise end early in it and wait for the rest. It is
        cut to `paced_tokens` while any sequence decodes.
        """
        wanted = full = self._max_step_tokens
        if len(self._policy) <= SHORT_QUEUE and any(each.is_loading and not each.fetch_from for each in running):
            wanted = len(self._running) + full // 4
        elif paced_tokens is not None and any(e.num_output_tokens and e.num_new_tokens == 1 for e in self._running):
            wanted = paced_tokens
        return min(max(wanted, len(self._running) + full // 8), full)

    def _make_room_for_images(self) -> None:
        """Gives window blocks for a whole bidirectional image to each sequence that has come to one."""
        if self.images and self.images.encoder.is_bidirectional:
            for sequence in [each for each in self._running if each.num_computed_tokens < each.images_end]:
                if not sequence.is_loading and (run := self.images.cut_run(sequence, sequence.num_computed_tokens + 1)):
                    self._admission.make_room(sequence, run.stop)

    def _prompt_cost(self, sequence: Sequence) -> int:
        return sequence.num_new_tokens + (self.images.encoding_cost(sequence) if self.images else 0)

    def _schedule_prompt(self, sequence: Sequence, budget: int) -> tuple[Chunk | None, int]:
        """Plans a sequence's next tokens, then the encoding of its next images. Returns the chunk and budget spent."""
        images, start = self.images, sequence.num_computed_tokens
        if not images or start >= sequence.images_end:
            chunk = self._schedule_chunk(sequence, budget)
            return chunk, chunk.end - chunk.start
        end = images.chunk_end(sequence, start + min(sequence.num_new_tokens, budget))
        if self._has_windows:
            end = self.kv_cache.extend_towards(self._running[sequence], end)
            if run := images.cut_run(sequence, end):
                end = max(run.start, start)
        planned = self._schedule_chunk(sequence, end - start) if end > start else None
        return planned, end - start + images.plan_encoding(sequence, max(budget - (end - start), 0))

    def _schedule_chunk(self, sequence: Sequence, max_tokens: int) -> Chunk:
        """Plans up to `max_tokens` of the sequence's next tokens, and a sample if they are its last."""
        req_index, start, tokens = self._running[sequence], sequence.num_computed_tokens, sequence.tokens
        count = min(sequence.num_new_tokens, max_tokens)
        if self._has_windows and count > 1:  # a prompt gets its window blocks a step at a time
            count = self.kv_cache.extend_towards(req_index, start + count) - start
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
