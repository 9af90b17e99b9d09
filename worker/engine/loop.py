"""The engine's thread. Other threads reach the engine only through commands, which it runs between steps."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId, Delta, WorkerRequest
from ...protocol.model import ModelCard
from ...protocol.routing import Occupancy
from .failure import fail
from .grammar import GrammarMatcher
from .perf_stats import PerfStats
from .report import OnStart, Report
from .step import Limits

Result = TypeVar("Result")

COPY_SHARE = 0.25
"""The share of a step's time that copies of KV may take before the next step, so that they never stop decoding."""


class AnyEngine(Protocol):
    """What a worker serves: an `Engine` or a `PoolingEngine`."""

    card: ModelCard
    limits: Limits
    stats: PerfStats
    block_bytes: int

    def validate(self, request: WorkerRequest) -> str | None:
        """Returns why a request cannot be run, or None if it can. Any thread may call this."""

    def add(self, request: WorkerRequest, grammar: GrammarMatcher | None = None) -> None: ...

    def cancel(self, attempt: AttemptId) -> None: ...

    def step(self, *, on_start: OnStart | None = None) -> list[Delta] | None:
        """Runs a step, and returns its deltas. Returns None if there is nothing to do for now."""

    def report(self, deltas: list[Delta], arrived: list[AttemptId]) -> Report: ...

    def read(self, hashes: list[BlockHash]) -> Callable[[], memoryview]: ...

    def write(self, attempt: AttemptId, hashes: list[BlockHash], contents: memoryview) -> int: ...

    def end_fetch(self, attempt: AttemptId) -> None: ...


class EngineLoop:
    """Steps an engine on the thread that calls `run`. Any thread may call the other methods."""

    def __init__(self, engine: AnyEngine) -> None:
        self.engine = engine
        self._commands: deque[Callable[[], object]] = deque()
        self._copies: deque[Callable[[], object]] = deque()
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

        self._enqueue(self._commands, command)

    def cancel(self, attempt: AttemptId) -> None:
        self._enqueue(self._commands, lambda: self.engine.cancel(attempt))

    def end_fetch(self, attempt: AttemptId) -> None:
        self._enqueue(self._commands, lambda: self.engine.end_fetch(attempt))

    def copy(self, work: Callable[[], Result]) -> Future[Result]:
        """Queues a read or a write of KV, to run on the engine's thread between steps."""
        future: Future[Result] = Future()

        def command() -> None:
            if future.set_running_or_notify_cancel():
                future.set_result(work())

        self._enqueue(self._copies, command)
        return future

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def run(self, publish: Callable[[Report], object]) -> None:
        """Runs until `stop`. Each turn runs the queued commands and one step, and publishes a report."""

        def publish_start(prefilling: list[AttemptId], occupancy: Occupancy) -> None:
            publish(Report([], self._arrived, prefilling, occupancy))
            self._arrived = []

        step_s = 0.0
        while not self._stopped:
            self._wake.clear()
            self._turn_started_s = time.monotonic()
            self._run_commands(until_s=self._turn_started_s + COPY_SHARE * step_s)
            started_s = time.monotonic()
            deltas = self.engine.step(on_start=publish_start)
            step_s = time.monotonic() - started_s
            publish(self.engine.report(self._failed + (deltas or []), self._arrived))
            self._arrived, self._failed = [], []
            self._turn_started_s = None
            if deltas is None and not self._copies and not self._stopped:
                self._wake.wait()

    def _enqueue(self, queue: deque[Callable[[], object]], command: Callable[[], object]) -> None:
        queue.append(command)
        self._wake.set()

    def _run_commands(self, until_s: float) -> None:
        while self._commands:
            self._commands.popleft()()
        while self._copies:
            self._copies.popleft()()
            if time.monotonic() > until_s:
                break
