"""Runs a scheduler's steps on a runner. It needs no Ray and no sockets, so tests and benchmarks call it directly."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from ..protocol.blocks import BlockHash
from ..protocol.generation import AttemptId, Delta, Generate, Order
from ..protocol.routing import ModelCard
from .grammar import Constraint
from .pace import Pace
from .pool import BlockPool
from .report import Report
from .scheduler import Scheduler
from .step import Limits, Outcome, Runner, Step


class Engine:
    def __init__(self, card: ModelCard, limits: Limits, runner: Runner, block_bytes: int) -> None:
        self.card = card
        self.limits = limits
        self.block_bytes = block_bytes
        self.pace = Pace()
        self.pool = BlockPool(limits.blocks, card.block_size, card.shares_blocks)
        self.scheduler = Scheduler(self.pool, card.identity, limits.sequences, limits.step_tokens)
        self._runner = runner
        self._in_flight: deque[tuple[Step, Callable[[], Outcome]]] = deque()
        self._started_s = 0.0  # when the runner got to the oldest of those
        self._planned_s = 0.0

    def objection(self, request: Order) -> str | None:
        if not isinstance(request, Generate):
            return "This model only generates."
        tokens, stopping, card = request.prompt + request.generated, request.stopping, self.card
        if not request.prompt:
            return "The prompt is empty."
        if (length := len(request.prompt) + stopping.max_tokens) > card.max_model_len:
            return f"The prompt and max_tokens come to {length} tokens, and the context holds {card.max_model_len}."
        if len(request.generated) >= max(stopping.max_tokens, 1):
            return f"{len(request.generated)} tokens are generated already, and max_tokens is {stopping.max_tokens}."
        return card.unknown_token([min(tokens), max(tokens), *request.sampling.logit_bias])

    def add(self, request: Order, constraint: Constraint | None = None) -> None:
        assert isinstance(request, Generate)
        self.scheduler.add(request, constraint)

    def cancel(self, attempt: AttemptId) -> None:
        self.scheduler.cancel(attempt)

    def step(self) -> list[Delta] | None:
        """Launches the next step, and then waits for the oldest. None if there is nothing to do for now."""
        self._planned_s = time.monotonic()
        if not self._in_flight:
            self._started_s = self._planned_s
        if step := self.scheduler.plan():
            self._in_flight.append((step, self._runner.launch(step)))
            if len(self._in_flight) <= self._runner.lookahead:
                return []
        if not self._in_flight:
            return None
        step, wait = self._in_flight.popleft()
        outcome = wait()
        started_s, self._started_s = self._started_s, time.monotonic()
        self.pace.record(step, self._started_s - started_s)
        return self.scheduler.commit(outcome)

    def run(self, requests: Iterable[Generate]) -> dict[AttemptId, list[Delta]]:
        """Adds the requests, and steps until there is nothing left to do."""
        for request in requests:
            self.scheduler.add(request)
        streams: dict[AttemptId, list[Delta]] = {}
        while (deltas := self.step()) is not None:
            for delta in deltas:
                streams.setdefault(delta.attempt, []).append(delta)
        return streams

    def report(self, deltas: list[Delta], arrived: list[AttemptId]) -> Report:
        prefilling, occupancy = list(self.scheduler.prefilling()), self.scheduler.occupancy()
        wants, begun_s = self.scheduler.take_wants(), dict.fromkeys(self.scheduler.begun, self._planned_s)
        return Report(deltas, arrived, prefilling, occupancy, wants, *self.pool.take_changes(), begun_s)

    def read(self, hashes: list[BlockHash]) -> Callable[[], memoryview]:
        """Starts copying out as many of the leading blocks as are here."""
        blocks = self.pool.match(hashes)
        return self._runner.read_blocks(blocks) if blocks else lambda: memoryview(b"")

    def write(self, attempt: AttemptId, hashes: list[BlockHash], contents: memoryview) -> int:
        """Takes what a peer's `read` gave, if the attempt still wants it, and says how many blocks that was."""
        count, rest = divmod(len(contents), self.block_bytes)
        if rest or not 0 < count <= len(hashes) or not (blocks := self.scheduler.receive(attempt, hashes[:count])):
            return 0
        self._runner.write_blocks(blocks, contents)
        return count

    def end_fetch(self, attempt: AttemptId) -> None:
        self.scheduler.end_fetch(attempt)
