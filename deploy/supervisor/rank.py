"""The Ray actor: one process of a worker. Its methods run on the main thread, where signals arrive."""

import os
import signal
from typing import TypeAlias

from ...worker.machine import usable_cores
from ...worker.settings import WorkerSettings
from ..logs import log_as

Environment: TypeAlias = dict[str, str | None]
"""Variables to set in an actor. None removes one."""


class Rank:
    """Torch reads the environment as it is imported, so the worker's code is imported only once that is set."""

    def __init__(self, settings: WorkerSettings, rank: int, environment: Environment) -> None:
        self._settings = settings
        self._rank = rank
        for name, value in environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if settings.engine.neighbours > usable_cores():
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # threads that spin on a shared core starve each other
        log_as(f"{settings.id}/{rank}" if rank else settings.id)

    def bind(self) -> tuple[str, str]:
        """For rank 0. Returns where the worker answers, and where its other ranks meet it."""
        from ...worker.worker import Worker

        self._worker = Worker(self._settings)
        signal.signal(signal.SIGTERM, lambda *_: self._worker.drain())
        return self._worker.address, self._worker.rendezvous

    def lead(self) -> None:
        """Returns once the worker has drained."""
        self._worker.run()

    def follow(self, rendezvous: str) -> None:
        from ...worker.worker import follow

        follow(self._settings.engine, self._rank, rendezvous)
