"""Decides which workers to start, to drain and to kill. It has no I/O, and the time is passed in."""

import math
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass

from msgspec import Struct

from ...protocol.generation import Pong
from ...protocol.reloading import Version
from ...protocol.routing import SILENCE_S, WorkerId
from ..cluster.nodes import NodeId
from ..planning.plan import Pool

SILENCE_TIMEOUT_S = 3 * SILENCE_S
"""A ready worker that is silent or stuck for this long is killed.

This is longer than a frontend waits, since moving a stream is cheap and loading a model is not.
"""

LOADING_SILENCE_TIMEOUT_S = 300.0
"""The timeout for a worker that is loading, when a library on a slow disk can block its I/O thread for long."""

DRAIN_S = 300.0
"""A worker that has not drained by then is killed. Its streams resume elsewhere, as after a crash.

The time does not run while it has streams that no other worker of its pool could resume, for lack of its identity or
of its context.
"""

FINAL_DRAIN_SHARE = 0.2
"""In this last share of a stopping node's notice, even a pool's last worker drains, so that its streams can end."""

MAX_BACK_OFF_S = 60.0

PLACEMENT_TIMEOUT_S = 10.0
"""If Ray has not placed a worker by then, the cluster is taken to have no room for it."""


class Start(Struct, frozen=True):
    """A decision to start a new worker in a pool."""

    worker: WorkerId
    pool: Pool


class Kill(Struct, frozen=True):
    """A decision to kill a worker that is silent, stuck or too slow to drain."""

    worker: WorkerId
    reason: str


class Retire(Struct, frozen=True):
    """A decision to remove a healthy worker. It drains first, unless it has never served."""

    worker: WorkerId
    reason: str
    drain: bool = True


@dataclass(slots=True)
class _PendingStart:
    """A place in a pool that has no worker, and the time at which to start one."""

    pool: Pool
    due_s: float = 0.0
    back_off_s: float = 0.0  # the wait before the next start, if this worker never becomes ready


@dataclass(slots=True)
class _Worker:
    pool: Pool
    seeking_room_since_s: float  # its start, or the last end of any worker, which may have made room
    back_off_s: float = 0.0
    node: NodeId | None = None  # None until Ray has placed it
    ready: bool = False
    healthy_s: float | None = None  # when it was last known to be healthy; None until it listens
    stuck: bool = False
    identity: str | None = None  # of the model that it has loaded
    tokenizer: str | None = None  # its digest; None for a simulated worker, which suits any
    max_model_len: int = 0
    busy: bool = False  # it has streams
    blocks_replacement: bool = False  # it holds memory that its replacement needs
    on_stopping_node: bool = False
    drain_by_s: float = math.inf  # on a stopping node, when it drains even with no replacement
    outdated: bool = False  # it is from an earlier plan, and has other settings or files than its pool
    leaving: str | None = None  # why it has given up its place
    draining_since_s: float | None = None


class Reconciler:
    """Keeps each pool at its size: it takes events about workers, and `decide` returns what to do.

    Each place in a pool always has either a worker or a pending start. A worker that is leaving has given up its place.
    """

    def __init__(
        self,
        pools: list[Pool],
        new_id: Callable[[Pool], WorkerId],
        fits_without: Callable[[Pool, Container[WorkerId]], bool],
    ) -> None:
        """`fits_without` says whether a node would have room for a pool's new worker, if some workers were gone."""
        self.fits_without = fits_without
        self.needed: Collection[Version] = ()  # old versions for which frontends may still have requests
        self._pools = list(pools)
        self._new_id = new_id
        self._pending = [_PendingStart(pool) for pool in pools for _ in range(pool.size)]
        self._workers: dict[WorkerId, _Worker] = {}

    def size(self, pool: Pool) -> int:
        return len(self.members(pool)) + len(self._pending_in(pool))

    def members(self, pool: Pool) -> list[WorkerId]:
        """The workers of a pool that are not leaving, oldest first."""
        return [name for name, worker in self._workers.items() if worker.pool is pool and not worker.leaving]

    def ready_count(self, pool: Pool) -> int:
        return sum(self._workers[name].ready for name in self.members(pool))

    def tokenizers(self, pool: Pool) -> set[str | None]:
        """The tokenizer digests of a pool's ready members."""
        return {self._workers[name].tokenizer for name in self.members(pool) if self._workers[name].ready}

    def without_room(self, pool: Pool, now_s: float) -> bool:
        """Whether Ray has long been unable to place one of a pool's members."""
        return any(_has_no_room(self._workers[name], now_s) for name in self.members(pool))

    @property
    def is_any_leaving(self) -> bool:
        return any(worker.leaving for worker in self._workers.values())

    def is_settled(self, pool: Pool, now_s: float) -> bool:
        """Whether a pool has finished changing, except for workers that wait for room or for requests to end."""
        return not self._pending_in(pool) and all(
            (worker.draining_since_s is not None or self._is_needed(worker))
            if worker.leaving
            else not worker.outdated and (worker.ready or _has_no_room(worker, now_s))
            for worker in self._workers.values()
            if worker.pool is pool
        )

    def add_pool(self, pool: Pool) -> None:
        """Adds a pool, which is empty until it is resized. Adding it again does nothing."""
        self._pools = [*self._pools_but(pool), pool]

    def remove_pool(self, pool: Pool, reason: str) -> None:
        """Has all of a pool's workers leave, with no replacement."""
        self.resize(pool, 0, reason)
        self._pools = self._pools_but(pool)

    def hand_over(self, old: Pool, new: Pool) -> None:
        """Moves a pool's places to its successor. Workers whose settings differ are then replaced, one at a time."""
        self._pools = self._pools_but(old)
        for pending in self._pending_in(old):
            pending.pool = new
        for worker in self._workers.values():
            if worker.pool is old:
                worker.pool, worker.outdated = new, worker.outdated or not new.same_workers(old)

    def adopt(
        self, worker_id: WorkerId, pool: Pool, node: NodeId, outdated: bool, now_s: float, draining: bool = False
    ) -> None:
        """Takes on a worker that an earlier supervisor left serving, perhaps in a pool that it had scaled up."""
        worker = _Worker(pool, now_s, node=node, ready=True, healthy_s=now_s, outdated=outdated)
        if draining:  # it gets no place, or it could push out its own replacement
            worker.leaving, worker.draining_since_s = "is draining", now_s
        elif pending := self._pending_in(pool):
            self._pending.remove(pending[0])
        self._workers[worker_id] = worker
        self.resize(pool, min(self.size(pool), pool.max_size))

    def resize(self, pool: Pool, size: int, reason: str = "is no longer needed") -> None:
        """Sets a pool's size. It sheds pending starts first, then loading workers, outdated ones and the newest."""
        self._pending += [_PendingStart(pool) for _ in range(size - self.size(pool))]
        for pending in self._pending_in(pool)[: self.size(pool) - size]:
            self._pending.remove(pending)
        workers = [self._workers[name] for name in self.members(pool)]
        for worker in sorted(workers, key=lambda worker: (not worker.ready, worker.outdated))[size:]:
            worker.leaving = reason

    def placed(self, worker_id: WorkerId, node: NodeId) -> None:
        """Records the node on which Ray has placed a worker."""
        if worker := self._workers.get(worker_id):
            worker.node = node

    def evacuate(self, stops_in_s: Mapping[NodeId, float], now_s: float) -> None:
        """Starts to replace every worker on these nodes, each of which will stop after so long."""
        for worker in self._workers.values():
            if worker.node and worker.node in stops_in_s and not worker.on_stopping_node:
                worker.on_stopping_node = True
                worker.drain_by_s = now_s + (1 - FINAL_DRAIN_SHARE) * stops_in_s[worker.node]
                self._replace(worker, "is on a node that is stopping")

    def asked_to_drain(self, worker_id: WorkerId) -> None:
        """Starts to replace a worker that someone has asked to drain."""
        if worker := self._workers.get(worker_id):
            self._replace(worker, "has been asked to leave")

    def crowded_out(self, worker_id: WorkerId) -> None:
        """Records that a worker ran out of memory as it loaded. Leaving workers on its node may then drain at once."""
        if failed := self._workers.get(worker_id):
            for worker in self._workers.values():
                worker.blocks_replacement |= bool(worker.leaving) and worker.node == failed.node

    def listening(self, worker_id: WorkerId, now_s: float) -> None:
        """Records that a worker has opened its socket. Its silence counts against it from now on."""
        if worker := self._workers.get(worker_id):
            worker.healthy_s = now_s

    def answered(self, worker_id: WorkerId, pong: Pong, now_s: float) -> None:
        """Records a worker's `Pong`.

        A worker is killed only if it stays stuck for the whole timeout, since a machine that was paused also wakes up
        in what looks like a stuck step.
        """
        if worker := self._workers.get(worker_id):
            worker.stuck = pong.stuck
            if not pong.stuck:
                worker.healthy_s = now_s

    def loaded(self, worker_id: WorkerId, now_s: float) -> None:
        """Records that a worker has loaded its model, and is ready."""
        if (worker := self._workers.get(worker_id)) and not worker.ready:
            worker.ready, worker.healthy_s = True, now_s

    def reported(
        self, worker_id: WorkerId, identity: str, max_model_len: int, busy: bool, tokenizer: str | None = None
    ) -> None:
        """Records what the router says of a worker: what it has loaded, and whether it has streams."""
        if worker := self._workers.get(worker_id):
            worker.identity, worker.max_model_len, worker.busy = identity, max_model_len, busy
            worker.tokenizer = tokenizer

    def draining(self, worker_id: WorkerId, now_s: float) -> None:
        """Records that a worker is draining. Its replacement starts as soon as Ray has a device for it."""
        if (worker := self._workers.get(worker_id)) and worker.draining_since_s is None:
            worker.draining_since_s = now_s
            self._replace(worker, "is draining")

    def ended(self, worker_id: WorkerId, now_s: float) -> None:
        """Records that a worker has ended, and schedules its replacement.

        A worker that has served is replaced at once. After a failure to load, the wait is 1 s, and doubles each time.
        """
        if (worker := self._workers.pop(worker_id, None)) is None:
            return
        if worker.node is not None:
            for other in self._workers.values():
                other.seeking_room_since_s = now_s
        if not worker.leaving:
            wait_s = 0.0 if worker.ready else max(1.0, worker.back_off_s)
            self._pending.append(_PendingStart(worker.pool, now_s + wait_s, min(2 * wait_s, MAX_BACK_OFF_S)))

    def decide(self, now_s: float) -> list[Kill | Retire | Start]:
        """Returns the decisions that are due. The caller must carry them out, since they are recorded as done."""
        for worker in self._workers.values():
            if worker.draining_since_s is not None and worker.busy and not self._has_peer_to_resume(worker):
                worker.draining_since_s = now_s
        kills = [
            Kill(name, reason) for name, worker in self._workers.items() if (reason := _kill_reason(worker, now_s))
        ]
        for kill in kills:
            self.ended(kill.worker, now_s)
        for pool in self._pools:
            self._replace_outdated(pool, now_s)
        retirements = []
        for name, worker in self._workers.items():
            if worker.leaving and worker.draining_since_s is None and self._can_retire(worker, now_s):
                retirements.append(Retire(name, worker.leaving, worker.ready))
                self.draining(name, now_s)
        due = [pending for pending in self._pending if pending.due_s <= now_s]
        self._pending = [pending for pending in self._pending if pending.due_s > now_s]
        return [*kills, *retirements, *(self._start(pending, now_s) for pending in due)]

    def _pools_but(self, pool: Pool) -> list[Pool]:
        return [each for each in self._pools if each is not pool]

    def _pending_in(self, pool: Pool) -> list[_PendingStart]:
        return [pending for pending in self._pending if pending.pool is pool]

    def _replace(self, worker: _Worker, reason: str) -> None:
        if not worker.leaving:
            worker.leaving = reason
            self._pending.append(_PendingStart(worker.pool))

    def _has_peer_to_resume(self, worker: _Worker) -> bool:
        """Whether some worker that stays in the pool has the model and the context to resume this one's streams."""
        others = (self._workers[name] for name in self.members(worker.pool))
        return any(each.identity == worker.identity and each.max_model_len >= worker.max_model_len for each in others)

    def _replace_outdated(self, pool: Pool, now_s: float) -> None:
        """Starts to replace one outdated worker, once the rest of the pool is ready.

        So if the new settings cannot load, only one worker is lost. A worker that Ray has no room for does not delay
        this, provided that retiring the outdated ones would make room for it.
        """
        workers = [worker for worker in self._workers.values() if worker.pool is pool]
        outdated = [worker for worker in workers if worker.outdated]
        if not outdated or self._pending_in(pool) or any(worker.leaving for worker in workers):
            return
        unready = [worker for worker in workers if not worker.ready]
        if not unready or (all(_has_no_room(each, now_s) for each in unready) and self._can_make_room(pool)):
            self._replace(outdated[0], "has outdated settings")

    def _can_make_room(self, pool: Pool) -> bool:
        """Whether a new worker would fit in place of the pool's leaving and outdated ones."""
        dispensable = {
            name
            for name, worker in self._workers.items()
            if worker.pool is pool and (worker.leaving or worker.outdated or worker.node is None)
        }
        return self.fits_without(pool, dispensable)

    def _is_needed(self, worker: _Worker) -> bool:
        """Whether a worker is the last of its pool that takes requests of a `needed` version."""
        peers = [
            each
            for each in self._workers.values()
            if each.pool is worker.pool and each.ready and each.draining_since_s is None
        ]
        return any(
            [each is worker for each in peers if each.tokenizer in (None, digest)] == [True]
            for model, digest in self.needed
            if model == worker.pool.model_name
        )

    def _can_retire(self, worker: _Worker, now_s: float) -> bool:
        """Whether a leaving worker may drain now.

        A pool's last worker waits until its replacement is ready, unless it holds the room that the replacement needs.
        On a stopping node it is assumed to, since the node's successor may be waiting for its GPUs.
        """
        others = [self._workers[name] for name in self.members(worker.pool)]
        if not worker.ready or now_s >= worker.drain_by_s:
            return True
        if self._is_needed(worker):
            return False
        is_removed = not any(pool is worker.pool for pool in self._pools)
        if is_removed or worker.blocks_replacement or any(each.ready for each in others):
            return True
        if any(each.pool is worker.pool and each.draining_since_s is not None for each in self._workers.values()):
            return False  # another worker is draining, and its end may make the room
        no_room = bool(others) and all(_has_no_room(each, now_s) for each in others)
        return no_room and (worker.on_stopping_node or self._can_make_room(worker.pool))

    def _start(self, pending: _PendingStart, now_s: float) -> Start:
        worker_id = self._new_id(pending.pool)
        self._workers[worker_id] = _Worker(pending.pool, now_s, pending.back_off_s)
        return Start(worker_id, pending.pool)


def _has_no_room(worker: _Worker, now_s: float) -> bool:
    return worker.node is None and now_s - worker.seeking_room_since_s >= PLACEMENT_TIMEOUT_S


def _kill_reason(worker: _Worker, now_s: float) -> str | None:
    """Why a worker must be killed, as the end of a sentence, or None if it need not be."""
    if worker.draining_since_s is not None and now_s - worker.draining_since_s >= DRAIN_S:
        return f"has not drained in {DRAIN_S:g} s"
    timeout_s = SILENCE_TIMEOUT_S if worker.ready else LOADING_SILENCE_TIMEOUT_S
    if worker.healthy_s is None or now_s - worker.healthy_s < timeout_s:
        return None
    return "is stuck in a step" if worker.stuck else f"has been silent for {timeout_s:g} s"
