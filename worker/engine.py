"""Runs a scheduler's steps on a runner. It needs no Ray and no sockets, so tests and benchmarks call it directly."""

from collections import deque
from collections.abc import Callable

from ..protocol.generation import Delta
from ..protocol.routing import ModelCard
from .scheduler import Scheduler
from .step import Outcome, Runner


class Engine:
    def __init__(self, card: ModelCard, scheduler: Scheduler, runner: Runner) -> None:
        self.card = card
        self.scheduler = scheduler
        self.runner = runner
        self._in_flight: deque[Callable[[], Outcome]] = deque()

    def step(self) -> list[Delta] | None:
        """Launches the next step, and then waits for the oldest. None if there is nothing to do for now."""
        if step := self.scheduler.plan():
            self._in_flight.append(self.runner.launch(step))
            if len(self._in_flight) <= self.runner.lookahead:
                return []
        return self.scheduler.commit(self._in_flight.popleft()()) if self._in_flight else None
