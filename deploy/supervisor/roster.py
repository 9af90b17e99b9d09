"""Decides which workers to start and which to give up on. It has no I/O, and the time is passed in."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from ...protocol.generation import Pong
from ...protocol.routing import SILENCE_S, WorkerId
from ..plan import Pool

PATIENCE_S = 3 * SILENCE_S
"""Longer than a frontend's, since moving a stream is cheap and loading a model is not."""

LOADING_PATIENCE_S = 300.0
"""While a worker loads, a library on a slow disk can hold up its I/O thread for a long time."""

DRAIN_S = 300.0
"""Streams that are still on a draining worker by then are resumed elsewhere, as after a crash."""

MAX_BACK_OFF_S = 60.0


class Start(Struct, frozen=True):
    worker: WorkerId
    pool: Pool


class Kill(Struct, frozen=True):
    worker: WorkerId
    reason: str


@dataclass(slots=True)
class _Vacancy:
    pool: Pool
    fill_s: float = 0.0
    back_off_s: float = 0.0  # what the next worker in this place waits, if the one that fills it is never ready


@dataclass(slots=True)
class _Worker:
    pool: Pool
    back_off_s: float
    ready: bool = False
    well_s: float | None = None  # when it was last known to be well; None until Ray has found it a place
    stuck: bool = False
    draining_since_s: float | None = None


class Roster:
    """Each place in a pool is always either a worker or a vacancy. A draining worker has given up its place."""

    def __init__(self, pools: list[Pool], new_id: Callable[[Pool], WorkerId]) -> None:
        self._new_id = new_id
        self._vacancies = [_Vacancy(pool) for pool in pools for _ in range(pool.size)]
        self._workers: dict[WorkerId, _Worker] = {}

    def placed(self, worker_id: WorkerId, now_s: float) -> None:
        """The worker is listening, and so can be expected to answer."""
        if worker := self._workers.get(worker_id):
            worker.well_s = now_s

    def answered(self, worker_id: WorkerId, pong: Pong, now_s: float) -> None:
        """One stuck step is not enough to condemn a worker: a whole machine that was paused also wakes up in one."""
        if worker := self._workers.get(worker_id):
            worker.stuck = pong.stuck
            if not pong.stuck:
                worker.well_s = now_s

    def loaded(self, worker_id: WorkerId, now_s: float) -> None:
        if (worker := self._workers.get(worker_id)) and not worker.ready:
            worker.ready, worker.well_s = True, now_s

    def draining(self, worker_id: WorkerId, now_s: float) -> None:
        """Its replacement is asked for at once, and starts as soon as Ray has a device for it."""
        if (worker := self._workers.get(worker_id)) and worker.draining_since_s is None:
            worker.draining_since_s = now_s
            self._vacancies.append(_Vacancy(worker.pool))

    def ended(self, worker_id: WorkerId, now_s: float) -> None:
        """One that has served is replaced at once. Those that fail to load wait 1 s, then twice as long each time."""
        if (worker := self._workers.pop(worker_id, None)) and worker.draining_since_s is None:
            wait_s = 0.0 if worker.ready else max(1.0, worker.back_off_s)
            self._vacancies.append(_Vacancy(worker.pool, now_s + wait_s, min(2 * wait_s, MAX_BACK_OFF_S)))

    def decide(self, now_s: float) -> list[Kill | Start]:
        kills = [Kill(name, fault) for name, worker in self._workers.items() if (fault := _fault(worker, now_s))]
        for kill in kills:
            self.ended(kill.worker, now_s)
        due = [vacancy for vacancy in self._vacancies if vacancy.fill_s <= now_s]
        self._vacancies = [vacancy for vacancy in self._vacancies if vacancy.fill_s > now_s]
        return [*kills, *map(self._fill, due)]

    def _fill(self, vacancy: _Vacancy) -> Start:
        worker_id = self._new_id(vacancy.pool)
        self._workers[worker_id] = _Worker(vacancy.pool, vacancy.back_off_s)
        return Start(worker_id, vacancy.pool)


def _fault(worker: _Worker, now_s: float) -> str | None:
    if worker.draining_since_s is not None and now_s - worker.draining_since_s >= DRAIN_S:
        return f"has not drained in {DRAIN_S:g} s"
    patience_s = PATIENCE_S if worker.ready else LOADING_PATIENCE_S
    if worker.well_s is None or now_s - worker.well_s < patience_s:
        return None
    return "is stuck in a step" if worker.stuck else f"has been silent for {patience_s:g} s"
