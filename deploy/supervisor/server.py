"""The supervisor's sockets and clock. It carries out what the `Roster` and the `Scaler`s decide."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...protocol.generation import Drain, Ping, Pong
from ...protocol.routing import HEARTBEAT_S, Fleet, Member, Subscribe, WorkerId
from ...protocol.sockets import Dialer
from ..cluster.nodes import NodeId, survey
from ..plan import Plan, Pool, new_worker_id
from .group import Group, WorkerFailed, fingerprint
from .rank import FleetConfig
from .roster import PATIENCE_S, PLACING_S, Dismiss, Kill, Roster, Start
from .scaling import Scaler
from .spread import pick_node

log = logging.getLogger(__name__)

TICK_S = HEARTBEAT_S / 2

DOUBT_S = 90.0
"""How long a node is avoided after a worker on it was given up. Ray takes a minute to see that a node is cut off."""


@dataclass(slots=True)
class _Charge:
    """A worker in the supervisor's care."""

    pool: Pool
    group: Group
    life: asyncio.Task[None] = field(init=False)  # starts it, and ends when it does
    link: Dialer[Pong] | None = None  # once it listens
    dismissed: bool = False


class Supervisor:
    """Its clock counts ticks, so time in which it was paused or starved is not held against any worker."""

    def __init__(self, plan: Plan, surroundings: FleetConfig, report: Callable[[str], None]) -> None:
        """`report` is told, in a sentence, of each worker that fails."""
        self._plan = plan
        self._surroundings = surroundings
        self._report = report
        self._roster = Roster(plan.pools, lambda pool: new_worker_id(pool.role))
        self._scalers = {pool: Scaler(pool, plan.delays) for pool in plan.pools if pool.headroom}
        self._now_s = 0.0
        self._nodes = survey()
        self._doubted_until_s: dict[NodeId, float] = {}
        self._members: dict[WorkerId, Member] | None = None  # as the router last listed them
        self._charges: dict[WorkerId, _Charge] = {}
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        """Runs until cancelled, and then leaves the workers serving."""
        with contextlib.closing(Dialer(self._surroundings.router_address, Fleet, self._note_fleet)) as router:
            async with self._tasks:
                await self._take_over(router)
                self._tasks.create_task(self._watch_nodes())
                while True:
                    for decision in self._roster.decide(self._now_s):
                        self._carry_out(decision)
                    await self._tick(router)

    def remove_workers(self) -> None:
        for group in Group.left_behind(self._plan.fleet_name):
            group.close()

    async def _tick(self, router: Dialer[Fleet]) -> None:
        router.send(Subscribe())
        for charge in self._charges.values():
            if charge.link:
                charge.link.send(Ping([]))
                if charge.dismissed:
                    charge.link.send(Drain())  # again and again, since any message may be lost
        await asyncio.sleep(TICK_S)
        self._now_s += TICK_S

    async def _take_over(self, router: Dialer[Fleet]) -> None:
        """Adopts the workers that are serving through this router, and removes what else is left of the fleet."""
        groups = {group.label.worker: group for group in Group.left_behind(self._plan.fleet_name)}
        while groups and self._members is None:
            await self._tick(router)
        # The router may be new, and workers slow to notice if the last one's host vanished without a word.
        expected = {worker for worker, group in groups.items() if group.whole and group.node}
        deadline_s = self._now_s + PATIENCE_S
        while expected - (self._members or {}).keys() and self._now_s < deadline_s:
            await self._tick(router)

        # Mixed and decode workers can stand in for each other, when prefill workers come or go.
        pools = {(pool.model_name, pool.role == "prefill"): pool for pool in self._plan.pools}
        for worker, group in groups.items():
            info = member.worker if (member := (self._members or {}).get(worker)) else None
            pool = pools.get((info.model, info.role == "prefill")) if info else None
            if pool and info and info.card and group.whole and group.node:
                log.info("Adopting worker %s on %s.", worker, info.host)
                outdated = group.label.fingerprint != fingerprint(pool, self._surroundings)
                self._roster.adopt(worker, pool, group.node, outdated, self._now_s, info.state == "draining")
                self._keep(worker, pool, group, group.watch)
                self._link(worker, info.address)
            else:
                log.info("Removing worker %s, which an earlier supervisor left.", worker)
                group.close()

    def _carry_out(self, decision: Start | Kill | Dismiss) -> None:
        match decision:
            case Start(worker, pool):
                residents = [(charge.group.node, charge.pool) for charge in self._charges.values()]
                doubted = {node for node, until_s in self._doubted_until_s.items() if self._now_s < until_s}
                group = Group.start(worker, pool, self._surroundings, pick_node(pool, self._nodes, residents, doubted))
                self._keep(worker, pool, group, partial(self._start, worker, pool, group))
            case Kill(worker, reason):
                self._report(f"Worker {worker} {reason}.")
                if node := self._charges[worker].group.node:
                    self._doubted_until_s[node] = self._now_s + DOUBT_S
                self._end(worker)
            case Dismiss(worker, reason, drain):
                log.info("Worker %s %s, and is to %s.", worker, reason, "drain" if drain else "stop")
                self._charges[worker].dismissed = True
                if not drain:
                    self._end(worker)

    def _keep(self, worker: WorkerId, pool: Pool, group: Group, life: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def live() -> None:
            try:
                await life()
                log.info("Worker %s has drained.", worker)
            except WorkerFailed as failure:
                self._report(f"{pool.model_name}: {failure}" if len(self._plan.model_names) > 1 else str(failure))
            self._end(worker)

        self._charges[worker] = charge = _Charge(pool, group)
        charge.life = self._tasks.create_task(live())

    async def _start(self, worker: WorkerId, pool: Pool, group: Group) -> None:
        need = (each * pool.engine.tensor_parallel for each in (pool.cpu_claim, pool.gpu_claim))
        message = "Worker %s waits for Ray to find it a node with %g CPU and %g GPU free."
        reminder = asyncio.get_running_loop().call_later(2 * PLACING_S, log.info, message, worker, *need)
        try:
            self._roster.placed(worker, await group.placed())
        finally:
            reminder.cancel()
        self._link(worker, await group.bind())
        self._roster.listening(worker, self._now_s)
        await group.run()

    def _link(self, worker: WorkerId, address: str) -> None:
        self._charges[worker].link = Dialer(
            address, Pong, lambda pong: self._roster.answered(worker, pong, self._now_s)
        )

    def _end(self, worker: WorkerId) -> None:
        charge = self._charges.pop(worker)
        charge.life.cancel()
        charge.group.close()
        if charge.link:
            charge.link.close()
        self._roster.ended(worker, self._now_s)

    async def _watch_nodes(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._nodes = await asyncio.to_thread(survey)
            self._roster.evacuate({node.id for node in self._nodes if node.draining})

    def _note_fleet(self, fleet: Fleet) -> None:
        self._members = members = {member.worker.id: member for member in fleet.members}
        for worker, member in members.items():
            if member.worker.card is not None:
                self._roster.loaded(worker, self._now_s)
            if member.worker.state == "draining":
                self._roster.draining(worker, self._now_s)
        for pool, scaler in self._scalers.items():
            size = self._roster.size(pool)
            ready = [
                members[each] for each in self._roster.members(pool) if each in members and members[each].worker.card
            ]
            if (advice := scaler.advise(size, ready, self._now_s)) != size:
                log.info("Scaling %s (%s) from %d to %d workers.", pool.model_name, pool.role, size, advice)
                self._roster.resize(pool, advice)
