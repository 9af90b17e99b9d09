"""Spends a budget of tokens, step after step, on whichever sequences have tokens left to compute.

That one rule gives continuous batching, chunked prefill, prefix reuse and resumption. It has no tensors or sockets.
"""

from collections import deque
from itertools import filterfalse, takewhile

from msgspec import Struct, structs

from ..protocol.blocks import BlockHash, root_hash
from ..protocol.generation import AttemptId, Delta, Generate
from ..protocol.routing import Occupancy
from .grammar import Constraint
from .pool import BlockId, BlockPool
from .sequence import Sequence
from .step import Chunk, Join, Outcome, Slot, Step


class Want(Struct, frozen=True):
    """Blocks that a sequence would rather fetch than compute. It waits for `Scheduler.end_fetch`."""

    attempt: AttemptId
    address: str
    hashes: list[BlockHash]


class Scheduler:
    """Any one request must fit in the pool by itself. Then the oldest always makes progress."""

    def __init__(self, pool: BlockPool, identity: str, max_sequences: int, max_step_tokens: int) -> None:
        self.pool = pool
        self.max_step_tokens = max_step_tokens
        self.preemptions = 0
        self.begun: list[AttemptId] = []  # those whose first step is the one just planned
        self._identity = identity
        self._sequences: dict[AttemptId, Sequence] = {}  # each is waiting or running
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, Slot] = {}  # oldest first
        self._vacant_slots = list(reversed(range(max_sequences)))
        self._joins: dict[Slot, Join] = {}  # this and the next are for the next step
        self._vacated: set[Slot] = set()
        self._wants: list[Want] = []
        self._blocks_fetched = 0
        self._in_flight: deque[list[tuple[Sequence, Chunk]]] = deque()

    def add(self, request: Generate, constraint: Constraint | None = None) -> None:
        root = root_hash(self._identity, request.cache_salt)
        sequence = Sequence(request, root, self.pool.block_size, constraint)
        sequence.planned = len(self.pool.match(sequence.reusable)) * self.pool.block_size
        self._sequences[request.attempt] = sequence
        if request.generated:  # its client is in the middle of reading it, so it goes before any that has not begun
            self._waiting.insert(sum(1 for _ in takewhile(lambda each: each.generated, self._waiting)), sequence)
        else:
            self._waiting.append(sequence)

    def cancel(self, attempt: AttemptId) -> None:
        if (sequence := self._sequences.pop(attempt, None)) is None:
            return
        if sequence in self._running:
            self._vacate(sequence)
        else:
            self._waiting.remove(sequence)

    def plan(self) -> Step | None:
        """The next step, if there is anything to compute. Earlier steps need not have been committed."""
        self.begun = []
        if self._in_flight and any(sequence.constraint and sequence.awaited for sequence in self._running):
            return None  # its next mask depends on the token in flight
        self._grow()
        budget = self.max_step_tokens
        planned = []
        ready = deque(sorted(self._running, key=lambda sequence: sequence.left))  # so a prompt never starves a decode
        while budget and (sequence := ready.popleft() if ready else self._admit()):
            if sequence.fetch_from is None and (count := min(sequence.left, budget)):
                if sequence.cached_tokens is None:
                    self.begun.append(sequence.request.attempt)
                planned.append((sequence, sequence.plan(self._running[sequence], count)))
                self._seal(sequence)
                budget -= count
        if not planned:
            return None
        self._in_flight.append(planned)
        joins, self._joins = self._joins, {}
        vacated, self._vacated = self._vacated, set()
        return Step(list(joins.values()), [chunk for _, chunk in planned], list(vacated))

    def commit(self, outcome: Outcome) -> list[Delta]:
        """Takes the outcome of the oldest step in flight."""
        deltas = []
        for sequence, chunk in self._in_flight.popleft():
            if self._sequences.get(sequence.request.attempt) is not sequence:  # it ended while the step ran
                continue
            if chunk.targets and sequence.scores is not None:
                sequence.scores[chunk.start : chunk.end] = outcome.scores[chunk.slot]
            if chunk.draws:
                deltas.append(delta := sequence.extend(outcome.tokens[chunk.slot], outcome.logprobs.get(chunk.slot)))
                if delta.finish:
                    self.cancel(delta.attempt)
        return deltas

    def take_wants(self) -> list[Want]:
        wants, self._wants = self._wants, []
        return wants

    def receive(self, attempt: AttemptId, hashes: list[BlockHash]) -> list[BlockId] | None:
        """Where to write fetched blocks, before the next step. None if they are no longer what the sequence needs."""
        sequence = self._sequences.get(attempt)
        if sequence is None or sequence.fetch_from is None or sequence not in self._running:
            return None
        span = slice(sequence.sealed, sequence.sealed + len(hashes))
        if sequence.reusable[span] != hashes:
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
        )

    def _grow(self) -> None:
        """Gives each running sequence room for its next token, at the expense of the newest if need be."""
        for sequence in list(self._running):
            while sequence.planned == len(sequence.blocks) * self.pool.block_size > 0 and sequence.left:
                if block := self.pool.claim(1):
                    sequence.blocks += block
                else:
                    newest = next(reversed(self._running))
                    self._vacate(newest)
                    self._waiting.appendleft(newest)
                    self.preemptions += 1

    def _admit(self) -> Sequence | None:
        """Moves the first waiting sequence to a slot, with blocks for all its tokens, if there is room."""
        sequence = next(filterfalse(self._awaits_a_fetch, self._waiting), None) if self._vacant_slots else None
        if sequence is None or sequence.awaited:
            return None
        reusable = sequence.reusable
        reused = self.pool.match(reusable)
        missing = reusable[len(reused) :]
        fresh = -(-len(sequence.tokens) // self.pool.block_size) - len(reused)
        # With no block to spare for each of the others, the newcomer would be preempted within a few steps.
        if (blocks := self.pool.claim(fresh, reused, spare=len(self._running))) is None:
            return None
        self._waiting.remove(sequence)
        self._running[sequence] = slot = self._vacant_slots.pop()
        sequence.blocks, sequence.sealed, sequence.planned = blocks, len(reused), len(reused) * self.pool.block_size
        request = structs.replace(sequence.request, generated=sequence.tokens[len(sequence.request.prompt) :])
        self._joins[slot] = Join(slot, request, blocks.copy())
        if sequence.fetch_from and missing:
            self._wants.append(Want(request.attempt, sequence.fetch_from, missing))
        else:
            sequence.fetch_from = None
        return sequence

    def _awaits_a_fetch(self, sequence: Sequence) -> bool:
        """Whether the next block that another sequence is fetching is one of this one's too."""
        return any(
            each.fetch_from and each.reusable[each.sealed :][:1] == sequence.reusable[each.sealed :][:1] != []
            for each in self._running
        )

    def _seal(self, sequence: Sequence) -> None:
        # A block is offered as soon as it is planned. Each layer stores a whole step's KV before it attends, so
        # requests that arrive together with one prefix compute it once.
        while sequence.sealed < min(sequence.planned // self.pool.block_size, len(sequence.hashes)):
            self.pool.seal(sequence.blocks[sequence.sealed], sequence.hashes[sequence.sealed])
            sequence.sealed += 1

    def _vacate(self, sequence: Sequence) -> None:
        # A step in flight may yet write to these blocks, but whatever their next holder does comes after it.
        self._seal(sequence)
        self.pool.release(sequence.blocks)
        self._vacant_slots.append(slot := self._running.pop(sequence))
        self._joins.pop(slot, None)
        self._vacated.add(slot)
        sequence.blocks, sequence.fetch_from = [], None
