"""Spends a budget of tokens, step after step, on whichever sequences have tokens left to compute.

That one rule gives continuous batching, chunked prefill, prefix reuse and resumption. It has no tensors or sockets.
"""

from collections import deque
from collections.abc import Collection, Iterator
from itertools import takewhile

from msgspec import Struct, structs

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId, Delta, Generate
from ...protocol.model import ModelCard
from ...protocol.routing import Occupancy
from ..kv_cache.block_pool import BlockId, BlockPool
from .drafting import allot
from .failure import fail
from .grammar import Constraint
from .sequence import Sequence
from .step import Chunk, ModelRunnerOutput, NewRequestData, ReqIndex, SchedulerOutput


class KVLoadRequest(Struct, frozen=True):
    """Blocks that a sequence would rather fetch than compute. It waits for `Scheduler.end_fetch`."""

    attempt: AttemptId
    address: str
    hashes: list[BlockHash]


class Scheduler:
    """Any one request must fit in the pool by itself. Then the oldest always makes progress."""

    def __init__(
        self, pool: BlockPool, card: ModelCard, max_sequences: int, max_step_tokens: int, max_drafts: int = 0
    ) -> None:
        self.pool = pool
        self.preemptions = 0
        self.begun: list[AttemptId] = []  # those whose first step is the one just planned
        self._card = card
        self._max_step_tokens = max_step_tokens
        self._full_rows = min(1 + max_drafts, max_step_tokens)  # a step with this many has no room for guesses
        self._sequences: dict[AttemptId, Sequence] = {}  # each is waiting or running
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, ReqIndex] = {}  # oldest first
        self._vacant_slots = list(reversed(range(max_sequences)))
        self._joins: dict[ReqIndex, NewRequestData] = {}  # that the runner has yet to hear of
        self._vacated: set[ReqIndex] = set()  # likewise
        self._wants: list[KVLoadRequest] = []
        self._blocks_fetched = 0
        self._in_flight: deque[dict[Sequence, Chunk]] = deque()
        self._unfit: Sequence | None = None  # it found no room, and no block has been released since
        self._suspects: list[Sequence] = []  # they ran when a step failed; see `retract`

    def add(self, request: Generate, constraint: Constraint | None = None) -> None:
        sequence = Sequence(request, self._card, constraint)
        self._look_up(sequence)
        self._sequences[request.attempt] = sequence
        if request.generated:  # its client is in the middle of reading it, so it goes before any that has not begun
            self._waiting.insert(sum(1 for _ in takewhile(lambda each: each.generated, self._waiting)), sequence)
        else:
            self._waiting.append(sequence)

    def cancel(self, attempt: AttemptId) -> None:
        if (sequence := self._sequences.pop(attempt, None)) is None:
            return
        if sequence in self._suspects:
            self._suspects.remove(sequence)
        if sequence in self._running:
            self._vacate(sequence)
        else:
            self._waiting.remove(sequence)

    def plan(self) -> SchedulerOutput | None:
        """The next step, if there is anything to compute. Earlier steps need not have been committed."""
        self.begun = []
        if self._in_flight and self._needs_outcome():
            return None
        self._grow()
        budget = self._max_step_tokens
        planned: dict[Sequence, Chunk] = {}
        for sequence in self._turns():
            if sequence.fetch_from is None and (count := min(sequence.left, budget)):
                if sequence.cached_tokens is None:
                    self.begun.append(sequence.request.attempt)
                planned[sequence] = sequence.plan(self._running[sequence], count)
                self._seal(sequence)
                if not (budget := budget - count):
                    break
        if not planned:
            return None
        if not self._in_flight and all(chunk.draws and chunk.decodes for chunk in planned.values()):
            self._add_drafts(planned)
        self._in_flight.append(planned)
        joins, self._joins = self._joins, {}
        vacated, self._vacated = self._vacated, set()
        return SchedulerOutput(list(joins.values()), list(planned.values()), list(vacated))

    def commit(self, outcome: ModelRunnerOutput) -> list[Delta]:
        """Takes the outcome of the oldest step in flight."""
        deltas = []
        for sequence, chunk in self._in_flight.popleft().items():
            if self._sequences.get(sequence.request.attempt) is not sequence:  # it ended while the step ran
                continue
            if chunk.targets and sequence.scores is not None:
                sequence.scores[chunk.start : chunk.end] = outcome.scores[chunk.slot]
            if chunk.draws:
                if sequence in self._suspects:
                    self._suspects.remove(sequence)
                try:
                    delta = sequence.extend(outcome.tokens[chunk.slot], outcome.logprobs.get(chunk.slot))
                except Exception as error:
                    delta = fail(sequence.request, error, sequence.generated)
                deltas.append(delta)
                if delta.finish:
                    self.cancel(delta.attempt)
        return deltas

    def retract(self) -> Sequence | None:
        """Takes back the steps in flight, one of which has failed, and leaves no sequence running.

        Those that ran will each go on alone until they have drawn a token. One that fails even so is returned.
        """
        lost, self._in_flight = self._in_flight, deque()
        culprit = next((each for each in self._suspects[:1] if each in lost[0]), None)
        if culprit is None:
            self._suspects += [sequence for sequence in self._running if sequence not in self._suspects]
        while self._running:
            self._preempt_newest()
        for planned in lost:
            for sequence, chunk in planned.items():
                sequence.awaited, sequence.drafts = 0, []
                self.pool.discard(chunk.blocks)
        return culprit

    def take_wants(self) -> list[KVLoadRequest]:
        wants, self._wants = self._wants, []
        return wants

    def receive(self, attempt: AttemptId, hashes: list[BlockHash]) -> list[BlockId] | None:
        """Where to write fetched blocks, before the next step. None if they are no longer what the sequence needs."""
        sequence = self._sequences.get(attempt)
        if sequence is None or sequence.fetch_from is None or sequence not in self._running:
            return None
        span = slice(sequence.sealed, sequence.sealed + len(hashes))
        if sequence.upcoming(len(hashes)) != hashes:
            return None
        sequence.planned = span.stop * self.pool.block_size
        self._seal(sequence)
        self._blocks_fetched += len(hashes)
        return sequence.blocks[span]

    def end_fetch(self, attempt: AttemptId) -> None:
        """However the fetch went, the sequence computes whatever it still lacks."""
        if sequence := self._sequences.get(attempt):
            sequence.fetch_from = None

    def prefilling(self) -> dict[AttemptId, int]:
        """How many known tokens are left to compute, for each sequence that is not just decoding."""
        return {
            attempt: left
            for attempt, sequence in self._sequences.items()
            if (left := len(sequence.tokens) - sequence.planned) > 1
        }

    def occupancy(self) -> Occupancy:
        return Occupancy(
            running=len(self._running),
            waiting=len(self._waiting),
            queued_tokens=sum(self.prefilling().values()),
            blocks_total=self.pool.total,
            blocks_in_use=self.pool.in_use,
            blocks_fetched=self._blocks_fetched,
            blocks_cached=self.pool.cached,
        )

    def _needs_outcome(self) -> bool:
        """Whether the next step has to wait for those in flight: for its masks, its drafts, or a suspect's verdict."""
        if self._suspects or any(each.drafts or (each.constraint and each.awaited) for each in self._running):
            return True
        return all(each.left == 1 for each in self._running) and bool(self._draft(self._running))

    def _turns(self) -> Iterator[Sequence]:
        """The sequences that may spend the budget, in order. Those that wait are admitted as it reaches them."""
        for suspect in self._suspects[:1]:
            if suspect in self._running or self._admit(suspect):
                yield suspect
                return
        yield from sorted(self._running, key=lambda sequence: sequence.left)  # so a prompt never starves a decode
        while not self._suspects and (sequence := self._next_waiting()) and self._admit(sequence):
            yield sequence

    def _draft(self, decoding: Collection[Sequence]) -> dict[Sequence, list[int]]:
        if len(decoding) >= self._full_rows:
            return {}
        return allot({each: each.guesses() for each in decoding}, self._full_rows)

    def _add_drafts(self, planned: dict[Sequence, Chunk]) -> None:
        """Lengthens the chunks of a step that only decodes, where the blocks for that can be spared."""
        for sequence, drafts in self._draft(planned).items():
            needed = -(-(sequence.planned + len(drafts)) // self.pool.block_size)
            if (lacking := needed - len(sequence.blocks)) > 0:
                sequence.blocks += self.pool.claim(lacking, spare=len(self._running) - 1) or []
            if len(sequence.blocks) >= needed:
                planned[sequence] = sequence.plan_drafts(self._running[sequence], drafts)

    def _grow(self) -> None:
        """Gives each running sequence room for its next token, at the expense of the newest if need be."""
        for sequence in list(self._running):  # one that is preempted meanwhile has no blocks, and is passed over
            while sequence.planned == len(sequence.blocks) * self.pool.block_size > 0 and sequence.left:
                if block := self.pool.claim(1):
                    sequence.blocks += block
                else:
                    self._preempt_newest()
                    self.preemptions += 1

    def _preempt_newest(self) -> None:
        self._vacate(newest := next(reversed(self._running)))
        self._waiting.appendleft(newest)

    def _next_waiting(self) -> Sequence | None:
        """The first in the queue, passing over any that needs a block which a running sequence is fetching."""
        if not self._waiting or not self._vacant_slots:
            return None
        fetched = [(each.sealed, block) for each in self._running if each.fetch_from for block in each.upcoming(1)]
        for sequence in self._waiting:
            if not any(place < sequence.reusable and sequence.hashes[place] == block for place, block in fetched):
                return sequence
        return None

    def _admit(self, sequence: Sequence) -> bool:
        """Moves a waiting sequence to a slot, with blocks for all its tokens, if there is room."""
        if not self._vacant_slots or sequence.awaited:
            return False
        if sequence is self._unfit and not self.pool.match(sequence.upcoming(1)):
            return False  # as before, and to look again at every step would take longer the longer it is
        reused = self._look_up(sequence)
        fresh = -(-len(sequence.tokens) // self.pool.block_size) - len(reused)
        # With no block to spare for each of the others, the newcomer would be preempted within a few steps.
        if (blocks := self.pool.claim(fresh, reused, spare=len(self._running))) is None:
            self._unfit = sequence
            return False
        self._waiting.remove(sequence)
        self._running[sequence] = slot = self._vacant_slots.pop()
        sequence.blocks, sequence.sealed = blocks, len(reused)
        request = structs.replace(sequence.request, generated=sequence.tokens[len(sequence.request.prompt.tokens) :])
        self._joins[slot] = NewRequestData(slot, request, blocks.copy())
        if sequence.fetch_from and (missing := sequence.upcoming(fresh)):
            self._wants.append(KVLoadRequest(request.attempt, sequence.fetch_from, missing))
        else:
            sequence.fetch_from = None
        return True

    def _look_up(self, sequence: Sequence) -> list[BlockId]:
        """The cached blocks that a waiting sequence could start from. Its `planned` is set to their end."""
        reused = self.pool.match(sequence.hashes[: sequence.reusable])
        sequence.planned = len(reused) * self.pool.block_size
        return reused

    def _seal(self, sequence: Sequence) -> None:
        # A block is offered as soon as it is planned. Each layer stores a whole step's KV before it attends, so
        # requests that arrive together with one prefix compute it once.
        while sequence.sealed < min(sequence.planned // self.pool.block_size, len(sequence.hashes)):
            self.pool.seal(sequence.blocks[sequence.sealed], sequence.hashes[sequence.sealed])
            sequence.sealed += 1

    def _vacate(self, sequence: Sequence) -> None:
        """Takes back a running sequence's slot and blocks. The full ones stay cached."""
        # A step in flight may yet write to these blocks, but whatever their next holder does comes after it.
        self._seal(sequence)
        self.pool.release(sequence.blocks)
        self._vacant_slots.append(slot := self._running.pop(sequence))
        self._joins.pop(slot, None)
        self._vacated.add(slot)
        sequence.blocks, sequence.fetch_from, self._unfit = [], None, None
