"""The engine's thread. Other threads add and cancel requests through commands, which it runs between steps."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from msgspec import structs

from ...protocol.generation import AttemptId, Delta, WorkerRequest
from ...protocol.heap import wait_for_work
from ...protocol.model import ModelCard
from .failure import fail
from .grammar import GrammarMatcher
from .perf_stats import PerfStats
from .report import OnStart, Report
from .step import Limits

_PINNED_POLL_S = 1.0  # how often an idle loop looks for leases that have expired

COMMANDS_S = 0.02
"""How long a turn may spend on commands. The rest wait for a step, so that a burst of long prompts stops no stream."""


class AnyEngine(Protocol):
    """What a worker serves: an `Engine` or a `PoolingEngine`."""

    card: ModelCard
    limits: Limits
    stats: PerfStats

    def validate(self, request: WorkerRequest) -> str | None:
        """Returns why a request cannot be run, or None if it can. Any thread may call this."""

    def add(self, request: WorkerRequest, grammar: GrammarMatcher | None = None) -> None: ...

    def cancel(self, attempt: AttemptId) -> None: ...

    def step(self, *, on_start: OnStart | None = None) -> list[Delta] | None:
        """Runs a step, and returns its deltas. Returns None if there is nothing to do for now."""

    def report(self, deltas: list[Delta], arrived: list[AttemptId]) -> Report: ...


class EngineLoop:
    """Steps an engine on the thread that calls `run`. Any thread may call the other methods."""

    def __init__(self, engine: AnyEngine) -> None:
        self.engine = engine
        self._commands: deque[Callable[[], object]] = deque()
        self._wake = threading.Event()
        self._arrived: list[AttemptId] = []
        self._failed: list[Delta] = []  # an error for each arrival that the engine could not add
        self._turn_started_s: float | None = None
        self._stopped = False

    @property
    def turn_s(self) -> float:
        """How long the current turn of the loop has taken so far, or 0 while the loop is idle."""
        started_s = self._turn_started_s
        return 0.0 if started_s is None else time.monotonic() - started_s

    def add(self, request: WorkerRequest, grammar: GrammarMatcher | None = None) -> None:
        def command() -> None:
            self._arrived.append(request.attempt)
            try:
                self.engine.add(request, grammar)
            except Exception as error:
                self._failed.append(fail(request, error))

        self._enqueue(command)

    def cancel(self, attempt: AttemptId) -> None:
        self._enqueue(lambda: self.engine.cancel(attempt))

    def wake(self) -> None:
        """Has an idle loop take a turn, because a copy has changed what the scheduler can do."""
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def run(self, publish: Callable[[Report], object]) -> None:
        """Runs until `stop`. Each turn runs queued commands and one step, and publishes a report."""

        def publish_start(report: Report) -> None:
            publish(structs.replace(report, arrived=self._arrived))
            self._arrived = []

        while not self._stopped:
            self._wake.clear()
            self._turn_started_s = time.monotonic()
            self._run_commands(self._turn_started_s + COMMANDS_S)
            deltas = self.engine.step(on_start=publish_start)
            publish(report := self.engine.report(self._failed + (deltas or []), self._arrived))
            self._arrived, self._failed = [], []
            self._turn_started_s = None
            if deltas is None and not self._commands and not self._stopped:
                if report.occupancy.blocks_pinned:
                    self._wake.wait(_PINNED_POLL_S)
                else:
                    wait_for_work(self._wake.wait)

    def _run_commands(self, until_s: float) -> None:
        while self._commands:
            self._commands.popleft()()
            if time.monotonic() >= until_s:
                return

    def _enqueue(self, command: Callable[[], object]) -> None:
        self._commands.append(command)
        self._wake.set()
