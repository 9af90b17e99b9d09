"""The engine's thread. Other threads reach the engine only by leaving it chores, which it does between steps."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from msgspec import Struct

from ..protocol.blocks import BlockHash
from ..protocol.generation import AttemptId, Delta, Generate
from ..protocol.routing import Occupancy
from .engine import Engine
from .grammar import Constraint
from .scheduler import Want

Result = TypeVar("Result")

COPY_SHARE = 0.25
"""Between two steps, copies of KV may take this share of the last step's time. So they slow decoding, never stop it."""


class Report(Struct, frozen=True):
    """What one turn of the loop changed."""

    deltas: list[Delta]
    wants: list[Want]
    stored: list[BlockHash]
    removed: list[BlockHash]
    arrived: list[AttemptId]
    prefilling: list[AttemptId]
    occupancy: Occupancy


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._chores: deque[Callable[[], object]] = deque()
        self._copies: deque[Callable[[], object]] = deque()
        self._wake = threading.Event()
        self._arrived: list[AttemptId] = []
        self._turn_started_s: float | None = None
        self._stopped = False

    @property
    def turn_s(self) -> float:
        """How long the engine has been busy without a pause."""
        started_s = self._turn_started_s
        return 0.0 if started_s is None else time.monotonic() - started_s

    def add(self, request: Generate, constraint: Constraint | None = None) -> None:
        def chore() -> None:
            self.engine.scheduler.add(request, constraint)
            self._arrived.append(request.attempt)

        self._leave(self._chores, chore)

    def cancel(self, attempt: AttemptId) -> None:
        self._leave(self._chores, lambda: self.engine.scheduler.cancel(attempt))

    def end_fetch(self, attempt: AttemptId) -> None:
        self._leave(self._chores, lambda: self.engine.scheduler.end_fetch(attempt))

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
            publish(self._report(deltas or []))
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

    def _report(self, deltas: list[Delta]) -> Report:
        scheduler = self.engine.scheduler
        arrived, self._arrived = self._arrived, []
        changes = self.engine.pool.take_changes()
        return Report(
            deltas, scheduler.take_wants(), *changes, arrived, [*scheduler.prefilling()], scheduler.occupancy()
        )
