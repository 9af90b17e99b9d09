"""The engine's thread. Other threads reach the engine only by leaving it chores, which it does between steps."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId, Delta, WorkerRequest
from ...protocol.model import ModelCard
from .failure import fail
from .grammar import Constraint
from .perf_stats import PerfStats
from .report import Report
from .step import Limits

Result = TypeVar("Result")

COPY_SHARE = 0.25
"""Between two steps, copies of KV may take this share of the last step's time. So they slow decoding, never stop it."""


class AnyEngine(Protocol):
    """What a worker serves: an `Engine` or an `EncodingEngine`."""

    card: ModelCard
    limits: Limits
    pace: PerfStats
    block_bytes: int

    def objection(self, request: WorkerRequest) -> str | None:
        """Why a request cannot be run, if it cannot. Any thread may ask."""

    def add(self, request: WorkerRequest, constraint: Constraint | None = None) -> None: ...

    def cancel(self, attempt: AttemptId) -> None: ...

    def step(self) -> list[Delta] | None:
        """None if there is nothing to do for now."""

    def report(self, deltas: list[Delta], arrived: list[AttemptId]) -> Report: ...

    def read(self, hashes: list[BlockHash]) -> Callable[[], memoryview]: ...

    def write(self, attempt: AttemptId, hashes: list[BlockHash], contents: memoryview) -> int: ...

    def end_fetch(self, attempt: AttemptId) -> None: ...


class EngineLoop:
    def __init__(self, engine: AnyEngine) -> None:
        self.engine = engine
        self._chores: deque[Callable[[], object]] = deque()
        self._copies: deque[Callable[[], object]] = deque()
        self._wake = threading.Event()
        self._arrived: list[AttemptId] = []
        self._failed: list[Delta] = []  # the ends of those arrivals that the engine could not add
        self._turn_started_s: float | None = None
        self._stopped = False

    @property
    def turn_s(self) -> float:
        """How long the engine has been busy without a pause."""
        started_s = self._turn_started_s
        return 0.0 if started_s is None else time.monotonic() - started_s

    def add(self, request: WorkerRequest, constraint: Constraint | None = None) -> None:
        def chore() -> None:
            self._arrived.append(request.attempt)
            try:
                self.engine.add(request, constraint)
            except Exception as error:
                self._failed.append(fail(request, error))

        self._leave(self._chores, chore)

    def cancel(self, attempt: AttemptId) -> None:
        self._leave(self._chores, lambda: self.engine.cancel(attempt))

    def end_fetch(self, attempt: AttemptId) -> None:
        self._leave(self._chores, lambda: self.engine.end_fetch(attempt))

    def copy(self, work: Callable[[], Result]) -> Future[Result]:
        """Reads or writes KV, in turn with other copies."""
        future: Future[Result] = Future()

        def chore() -> None:
            if future.set_running_or_notify_cancel():
                future.set_result(work())

        self._leave(self._copies, chore)
        return future

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def run(self, publish: Callable[[Report], object]) -> None:
        step_s = 0.0
        while not self._stopped:
            self._wake.clear()
            self._turn_started_s = time.monotonic()
            self._do_chores(until_s=self._turn_started_s + COPY_SHARE * step_s)
            started_s = time.monotonic()
            deltas = self.engine.step()
            step_s = time.monotonic() - started_s
            publish(self.engine.report(self._failed + (deltas or []), self._arrived))
            self._arrived, self._failed = [], []
            self._turn_started_s = None
            if deltas is None and not self._copies and not self._stopped:
                self._wake.wait()

    def _leave(self, queue: deque[Callable[[], object]], chore: Callable[[], object]) -> None:
        queue.append(chore)
        self._wake.set()

    def _do_chores(self, until_s: float) -> None:
        while self._chores:
            self._chores.popleft()()
        while self._copies:
            self._copies.popleft()()
            if time.monotonic() > until_s:
                break
