"""Decides which workers to start, to drain and to give up on. It has no I/O, and the time is passed in."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from msgspec import Struct

from ...protocol.generation import Pong
from ...protocol.routing import SILENCE_S, WorkerId
from ..cluster.nodes import NodeId
from ..plan import Pool

PATIENCE_S = 3 * SILENCE_S
"""Longer than a frontend's, since moving a stream is cheap and loading a model is not."""

LOADING_PATIENCE_S = 300.0
"""While a worker loads, a library on a slow disk can hold up its I/O thread for a long time."""

DRAIN_S = 300.0
"""Streams that are still on a draining worker by then are resumed elsewhere, as after a crash."""

MAX_BACK_OFF_S = 60.0

PLACING_S = 10.0
"""If Ray has not placed a worker by then, it has no room for it."""


class Start(Struct, frozen=True):
    worker: WorkerId
    pool: Pool


class Kill(Struct, frozen=True):
    worker: WorkerId
    reason: str


class Dismiss(Struct, frozen=True):
    """A worker that has done nothing wrong is to go. One that has never served has nothing to drain."""

    worker: WorkerId
    reason: str
    drain: bool = True


@dataclass(slots=True)
class _Vacancy:
    pool: Pool
    fill_s: float = 0.0
    back_off_s: float = 0.0  # what the next worker in this place waits, if the one that fills it is never ready


@dataclass(slots=True)
class _Worker:
    pool: Pool
    started_s: float
    back_off_s: float = 0.0
    node: NodeId | None = None  # None until Ray has placed it
    ready: bool = False
    well_s: float | None = None  # when it was last known to be well; None until it listens
    stuck: bool = False
    outdated: bool = False  # it was adopted, and has other settings than its pool
    leaving: str | None = None  # why it has given up its place
    draining_since_s: float | None = None


class Roster:
    """Each place in a pool is always either a worker or a vacancy. A worker that is leaving has given up its place."""

    def __init__(self, pools: list[Pool], new_id: Callable[[Pool], WorkerId]) -> None:
        self._pools = pools
        self._new_id = new_id
        self._vacancies = [_Vacancy(pool) for pool in pools for _ in range(pool.size)]
        self._workers: dict[WorkerId, _Worker] = {}

    def size(self, pool: Pool) -> int:
        return len(self.members(pool)) + len(self._vacant(pool))

    def members(self, pool: Pool) -> list[WorkerId]:
        """The workers that have a place in it, oldest first."""
        return [name for name, worker in self._workers.items() if worker.pool is pool and not worker.leaving]

    def adopt(
        self, worker_id: WorkerId, pool: Pool, node: NodeId, outdated: bool, now_s: float, draining: bool = False
    ) -> None:
        """Takes on a worker that an earlier supervisor left serving, perhaps in a pool that it had scaled up."""
        worker = _Worker(pool, now_s, node=node, ready=True, well_s=now_s, outdated=outdated)
        if draining:  # it gets no place, or it could push out its own replacement
            worker.leaving, worker.draining_since_s = "is draining", now_s
        elif vacant := self._vacant(pool):
            self._vacancies.remove(vacant[0])
        self._workers[worker_id] = worker
        self.resize(pool, min(self.size(pool), pool.max_size))

    def resize(self, pool: Pool, size: int) -> None:
        """It shrinks by what costs least: vacancies, then loading workers, then outdated ones, then the newest."""
        self._vacancies += [_Vacancy(pool) for _ in range(size - self.size(pool))]
        for vacancy in self._vacant(pool)[: self.size(pool) - size]:
            self._vacancies.remove(vacancy)
        workers = [self._workers[name] for name in self.members(pool)]
        for worker in sorted(workers, key=lambda worker: (not worker.ready, worker.outdated))[size:]:
            worker.leaving = "is no longer needed"

    def placed(self, worker_id: WorkerId, node: NodeId) -> None:
        """Ray has found it a node."""
        if worker := self._workers.get(worker_id):
            worker.node = node

    def evacuate(self, nodes: Container[NodeId]) -> None:
        for worker in self._workers.values():
            if worker.node in nodes:
                self._replace(worker, "is on a node that is stopping")

    def listening(self, worker_id: WorkerId, now_s: float) -> None:
        """From now on it can be expected to answer."""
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
            self._replace(worker, "is draining")

    def ended(self, worker_id: WorkerId, now_s: float) -> None:
        """One that has served is replaced at once. Those that fail to load wait 1 s, then twice as long each time."""
        if (worker := self._workers.pop(worker_id, None)) and not worker.leaving:
            wait_s = 0.0 if worker.ready else max(1.0, worker.back_off_s)
            self._vacancies.append(_Vacancy(worker.pool, now_s + wait_s, min(2 * wait_s, MAX_BACK_OFF_S)))

    def decide(self, now_s: float) -> list[Kill | Dismiss | Start]:
        kills = [Kill(name, fault) for name, worker in self._workers.items() if (fault := _fault(worker, now_s))]
        for kill in kills:
            self.ended(kill.worker, now_s)
        for pool in self._pools:
            self._roll(pool)
        dismissals = [
            Dismiss(name, worker.leaving, worker.ready)
            for name, worker in self._workers.items()
            if worker.leaving and worker.draining_since_s is None and self._can_spare(worker, now_s)
        ]
        for dismissal in dismissals:
            self.draining(dismissal.worker, now_s)
        due = [vacancy for vacancy in self._vacancies if vacancy.fill_s <= now_s]
        self._vacancies = [vacancy for vacancy in self._vacancies if vacancy.fill_s > now_s]
        return [*kills, *dismissals, *(self._fill(vacancy, now_s) for vacancy in due)]

    def _vacant(self, pool: Pool) -> list[_Vacancy]:
        return [vacancy for vacancy in self._vacancies if vacancy.pool is pool]

    def _replace(self, worker: _Worker, reason: str) -> None:
        if not worker.leaving:
            worker.leaving = reason
            self._vacancies.append(_Vacancy(worker.pool))

    def _roll(self, pool: Pool) -> None:
        """Outdated workers go one at a time, from a whole pool, so settings that cannot load cost one at the most."""
        workers = [worker for worker in self._workers.values() if worker.pool is pool]
        whole = not self._vacant(pool) and all(worker.ready and not worker.leaving for worker in workers)
        if whole and (outdated := [worker for worker in workers if worker.outdated]):
            self._replace(outdated[0], "has outdated settings")

    def _can_spare(self, worker: _Worker, now_s: float) -> bool:
        """The last that serves a pool waits for its replacement, unless that needs its room."""
        others = [self._workers[name] for name in self.members(worker.pool)]
        crowded_out = bool(others) and all(each.node is None and now_s - each.started_s >= PLACING_S for each in others)
        return not worker.ready or any(each.ready for each in others) or crowded_out

    def _fill(self, vacancy: _Vacancy, now_s: float) -> Start:
        worker_id = self._new_id(vacancy.pool)
        self._workers[worker_id] = _Worker(vacancy.pool, now_s, vacancy.back_off_s)
        return Start(worker_id, vacancy.pool)


def _fault(worker: _Worker, now_s: float) -> str | None:
    if worker.draining_since_s is not None and now_s - worker.draining_since_s >= DRAIN_S:
        return f"has not drained in {DRAIN_S:g} s"
    patience_s = PATIENCE_S if worker.ready else LOADING_PATIENCE_S
    if worker.well_s is None or now_s - worker.well_s < patience_s:
        return None
    return "is stuck in a step" if worker.stuck else f"has been silent for {patience_s:g} s"
