"""Proposes draft tokens from a small model where that pays, and from n-grams elsewhere."""

import time
from collections import deque

from msgspec import structs

from ...protocol.generation import Generate, Sampling, Stopping
from ...protocol.prompt import Prompt
from ..engine.step import Chunk, DraftToken, SchedulerOutput
from ..kv_cache.allocation import ReqIndex
from .draft_cache import DraftSequence
from .draft_model import SCORED_TOKENS, DraftModel
from .draft_payoff import Payoff
from .ngram import NgramProposer
from .proposer import Launch


class DraftModelProposer:
    """A `Proposer` that runs a draft model after each small step that only decodes, for as long as `Payoff` says.

    At other times it only *probes* now and then: it scores the draft model on tokens already generated.

    The draft model sees only tokens, so it guesses worse where an image, an adapter or a grammar decides the answer.
    """

    def __init__(self, model: DraftModel, max_drafts: int) -> None:
        self._model, self._cache, self._max_drafts = model, model.cache, max_drafts
        self._payoff = Payoff()
        self._ngrams = NgramProposer(max_drafts)  # it also keeps every sequence's tokens
        self._sequences: dict[ReqIndex, DraftSequence] = {}
        self._launches: deque[Launch] = deque()  # of the steps in flight, and of any that have failed
        self._idle_from_s = 0.0  # when the device was last done with a step and its drafts
        self.runs_drafter_next = False

    @property
    def fixed_rows(self) -> float:
        return self._payoff.fixed_rows

    def warm_up(self) -> None:
        """Drafts for a prompt twice. The first time compiles the kernels, and the second gives the first timings."""
        limits = self._model.limits
        for salt in "ab":
            self._payoff = Payoff()
            tokens = [0] * min(limits.step_tokens // 4, limits.model_len)
            sequence = DraftSequence(Generate(0, Prompt(tokens, f"warm-up {salt}"), Sampling(), Stopping(1)), tokens)
            self._cache.hold_only([sequence])
            self._reserve(sequence)
            self._catch_up(sequence)
            self._run_pass([sequence])
        self._cache.hold_only([])

    def on_launch(self, launch: Launch) -> None:
        self._launches.append(launch)

    def propose(self, step: SchedulerOutput, sampled: dict[ReqIndex, list[int]]) -> dict[ReqIndex, list[DraftToken]]:
        while (launch := self._launches.popleft()).step is not step:
            pass
        ended_s = time.perf_counter()
        duration_s = ended_s - max(launch.started_s, self._idle_from_s)
        drafts = self._ngrams.propose(step, sampled)
        self._update_sequences(step)
        self.runs_drafter_next = False
        # After a prompt nothing is drafted, since that would delay its first token.
        if len(step.chunks) <= self._model.limits.sequences and all(_decodes(chunk) for chunk in step.chunks):
            self._payoff.record_step(sum(chunk.num_samples for chunk in step.chunks), duration_s)
            decoding = {self._sequences[req_index]: req_index for req_index in sampled}
            self._cache.hold_only(decoding)
            if chosen := self._choose(decoding, drafts):
                drafts |= {decoding[each]: guessed for each, guessed in self._draft(chosen, len(decoding)).items()}
            else:
                self._payoff.grant(duration_s)
                self._probe(list(decoding))
            self._payoff.charge(time.perf_counter() - ended_s)
        self._idle_from_s = time.perf_counter()
        return drafts

    def _update_sequences(self, step: SchedulerOutput) -> None:
        for req_index in step.freed:
            self._sequences.pop(req_index, None)
        for new in step.new_requests:
            tokens = self._ngrams.tokens_of(new.req_index)
            self._sequences[new.req_index] = DraftSequence(_text_only(new.request), tokens)
        for sequence in self._cache.req_indices:
            self._payoff.record_drafts(self._cache.settle(sequence))

    def _choose(
        self, decoding: dict[DraftSequence, ReqIndex], ngram_drafts: dict[ReqIndex, list[DraftToken]]
    ) -> list[DraftSequence]:
        """The sequences for which the draft model should pay, and do better than their n-grams, which cost nothing."""
        if not self._payoff.pays(len(decoding)):
            return []
        return [
            sequence
            for sequence, req_index in decoding.items()
            if all(draft.accept_prob < self._payoff.acceptance.rate for draft in ngram_drafts.get(req_index, ()))
            and self._is_worth_reading(sequence, len(decoding))
            and self._reserve(sequence)
        ]

    def _draft(self, sequences: list[DraftSequence], rows: int) -> dict[DraftSequence, list[DraftToken]]:
        """The drafts of those sequences that the draft model can catch up with now. The others take more steps."""
        if not self._claim_device():
            return {}
        for sequence in sequences:
            self._catch_up(sequence)
        return self._guess([each for each in sequences if each.num_unread_tokens <= SCORED_TOKENS], rows)

    def _guess(self, sequences: list[DraftSequence], rows: int) -> dict[DraftSequence, list[DraftToken]]:
        """Guesses a token at a time for as long as that should pay, in a step that has so many `rows` already."""
        drafts: dict[DraftSequence, list[DraftToken]] = {}
        chances, expected_tokens, passes = dict.fromkeys(sequences, 1.0), float(rows), 0
        while chances:
            self._run_pass(list(chances))
            for sequence in chances:
                token, confidence = sequence.guesses[-1]
                chances[sequence] *= self._payoff.acceptance.of(confidence)
                drafts.setdefault(sequence, []).append(DraftToken(token, chances[sequence]))
            expected_tokens, rows, passes = expected_tokens + sum(chances.values()), rows + len(chances), passes + 1
            going_on = [each for each in chances if passes + 1 < each.num_tokens_left and self._reserve(each)]
            likeliest = sorted(going_on, key=lambda each: -chances[each])[: self._max_drafts + 1 - rows]
            while likeliest and not self._payoff.is_worth_a_pass(
                [chances[each] for each in likeliest], expected_tokens, rows, passes
            ):
                likeliest.pop()
            chances = {each: chances[each] for each in likeliest}
        return drafts

    def _probe(self, decoding: list[DraftSequence]) -> None:
        """Measures acceptance and a pass anew, on the sequence with the least to read, if the allowance covers that."""
        scorable = [each for each in decoding if min(each.num_unread_tokens, each.num_output_tokens) > SCORED_TOKENS]
        sequence = min(scorable, key=lambda each: each.num_unread_tokens, default=None)
        if not (sequence and self._payoff.can_probe(sequence.num_unread_tokens) and self._reserve(sequence)):
            return
        if self._claim_device():
            self._catch_up(sequence)
            if sequence.num_unread_tokens <= SCORED_TOKENS:
                self._run_pass([sequence])

    def _claim_device(self) -> bool:
        """Whether the draft model can run now, with no later step in flight. Asks for a gap after the next step."""
        self.runs_drafter_next = True
        return not self._launches

    def _is_worth_reading(self, sequence: DraftSequence, sequences: int) -> bool:
        unread, left = sequence.num_unread_tokens, sequence.num_tokens_left
        if left < 2:  # the next step samples one token with no draft
            return False
        return unread <= SCORED_TOKENS or self._payoff.is_worth_reading(
            unread, sequence.num_output_tokens, left, sequences
        )

    def _reserve(self, sequence: DraftSequence) -> bool:
        return self._cache.reserve(sequence, len(sequence.tokens) + len(sequence.guesses))

    def _catch_up(self, sequence: DraftSequence) -> None:
        """Has the draft model read a sequence's tokens, unless they are few enough for its next pass."""
        if (unread := sequence.num_unread_tokens) > SCORED_TOKENS:
            started_s = time.perf_counter()
            self._payoff.acceptance.add(self._model.catch_up(sequence))
            self._payoff.record_reading(unread - sequence.num_unread_tokens, time.perf_counter() - started_s)

    def _run_pass(self, sequences: list[DraftSequence]) -> None:
        started_s = time.perf_counter()
        self._model.guess(sequences)
        self._payoff.record_pass(time.perf_counter() - started_s)


def _text_only(request: Generate) -> Generate:
    """The request without its images and its adapter, which only the served model can use."""
    return structs.replace(request, prompt=Prompt(request.prompt.tokens, request.prompt.salt))


def _decodes(chunk: Chunk) -> bool:
    return chunk.num_samples > 0 and chunk.is_decode
