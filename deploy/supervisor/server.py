"""The supervisor's sockets and clock. It carries out what the `Reconciler`, the `Scaler`s and a `Rollout` decide."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Awaitable, Callable, Container, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...protocol.adapter import LoraSupport
from ...protocol.errors import SetupError
from ...protocol.generation import Drain, DrainAsked, Hold, Ping, Pong
from ...protocol.reloading import Version
from ...protocol.routing import HEARTBEAT_S, Fleet, Member, Subscribe, WorkerId
from ...protocol.sockets.dialer import Dialer
from ..cluster.nodes import Node, NodeId, live_nodes
from ..planning.plan import Plan, Pool, new_worker_id
from ..reloading.coordinator import Coordinator
from .adapter_manager import AdapterManager
from .group import Group, WorkerFailed, fingerprint
from .rank import FleetConfig
from .reconciler import PLACEMENT_TIMEOUT_S, SILENCE_TIMEOUT_S, Kill, Reconciler, Retire, Start
from .rollout import Rollout
from .scaling import Scaler
from .spread import pick_node

log = logging.getLogger(__name__)

TICK_S = HEARTBEAT_S / 2

AVOID_NODE_S = 90.0
"""How long a node is avoided after a worker on it was killed. Ray takes a minute to see that a node is cut off."""


@dataclass(slots=True)
class _ManagedWorker:
    """The supervisor's handles on one worker: its Ray group, its task and its socket."""

    pool: Pool
    group: Group
    task: asyncio.Task[None] = field(init=False)  # starts the worker, and ends when the worker does
    dialer: Dialer[Pong | DrainAsked] | None = None  # once it listens
    retired: bool = False
    lora: LoraSupport | None = None  # from its card; kept here, since a new router lists no worker for a moment


class Supervisor:
    """Starts, pings, scales and replaces a fleet's workers.

    Its clock counts ticks, so time in which the supervisor was paused or starved is not held against any worker.

    It is also the `Workers` of its reload `Coordinator` and of its `AdapterManager`, which document those methods.
    """

    def __init__(
        self,
        plan: Plan,
        fleet_config: FleetConfig,
        report: Callable[[str], None],
        reread: Callable[[Plan], Awaitable[Plan]],
        remember: Callable[[Plan], None],
        make_adapter_manager: Callable[[Plan, "Supervisor"], AdapterManager],
    ) -> None:
        """`report` is called with one sentence for each worker that fails.

        On a reload, `reread` gives the plan that is to follow the running one, and `remember` is told if it does.
        """
        self._reread = reread
        self._remember = remember
        self._rollout: Rollout | None = None  # of the latest reload
        self._withheld: set[WorkerId] = set()
        self._has_adopted = asyncio.Event()
        self._plan = plan
        self._fleet_config = fleet_config
        self._report = report
        self._reconciler = Reconciler(plan.pools, lambda pool: new_worker_id(pool.role), self._fits_without)
        self._scalers = _scalers_for(plan)
        self._now_s = 0.0
        self._nodes = live_nodes()
        self._avoided_until_s: dict[NodeId, float] = {}
        self._members: dict[WorkerId, Member] | None = None  # as the router last listed them
        self._workers: dict[WorkerId, _ManagedWorker] = {}
        self._tasks = asyncio.TaskGroup()
        self._decisions_due = asyncio.Event()  # at each tick, and at once for a drain
        self.adapters = make_adapter_manager(plan, self)

    async def run(self) -> None:
        """Runs until cancelled, and then leaves the workers serving."""
        with contextlib.closing(Dialer(self._fleet_config.router_address, Fleet, self._on_fleet)) as router:
            async with self._tasks:
                coordinator = Coordinator(self._fleet_config.router_address, self, self.adapters)
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, coordinator.ask)
                self._tasks.create_task(coordinator.run())
                await self._adopt_existing(router)
                self._has_adopted.set()
                self._tasks.create_task(self._watch_nodes())
                self._tasks.create_task(self._decide())
                self._tasks.create_task(self.adapters.run())
                while True:
                    self._decisions_due.set()
                    await self._tick(router)

    def remove_workers(self) -> None:
        for group in Group.find_existing(self._plan.fleet_name):
            group.close()

    async def propose(self) -> Rollout:
        await self._has_adopted.wait()
        self._rollout = Rollout(self._reconciler, self._plan, await self._reread(self._plan))
        return self._rollout

    def commit(self, rollout: Rollout) -> None:
        self._plan, self._scalers = rollout.proposed, _scalers_for(rollout.proposed)
        self._remember(self._plan)
        for worker, managed in self._workers.items():
            if rollout.is_trying(managed.pool):
                self._withheld.discard(worker)
            managed.pool = next(filter(managed.pool.same_workers, self._plan.pools), managed.pool)

    def withheld(self) -> list[WorkerId]:
        self._withheld &= {*self._workers, *(self._members or ())}  # the router lists one for a while after its end
        return sorted(self._withheld)

    def keep(self, versions: set[Version]) -> None:
        self._reconciler.needed = versions

    def nodes(self, only_with_adapters: bool) -> list[Node]:
        if self._plan.ray_address is None:
            return []
        wanted = {each.group.node for each in self._workers.values() if each.pool.engine.adapter_store is not None}
        return [node for node in self._nodes if node.id in wanted or not only_with_adapters]

    def lora_supports(self, plan: Plan) -> dict[str, set[LoraSupport]]:
        current = {fingerprint(pool, self._fleet_config) for pool in plan.pools}
        supports: dict[str, set[LoraSupport]] = {}
        for managed in self._workers.values():
            if managed.lora and managed.group.label.fingerprint in current:
                supports.setdefault(managed.pool.model_name, set()).add(managed.lora)
        return supports

    async def _decide(self) -> None:
        while await self._decisions_due.wait():
            self._decisions_due.clear()
            if self._rollout:
                self._rollout.tick(self._now_s)
            for decision in self._reconciler.decide(self._now_s):
                self._carry_out(decision)

    async def _tick(self, router: Dialer[Fleet]) -> None:
        """Sends the heartbeats to the router and the workers, and advances the clock by one tick."""
        router.send(Subscribe())
        for managed in self._workers.values():
            if managed.dialer:
                managed.dialer.send(Ping([]))
                managed.dialer.send(Drain() if managed.retired else Hold())  # repeated, since any message may be lost
        await asyncio.sleep(TICK_S)
        self._now_s += TICK_S

    async def _adopt_existing(self, router: Dialer[Fleet]) -> None:
        """Adopts the workers that are serving through this router, and removes what else is left of the fleet."""
        groups = {group.label.worker: group for group in Group.find_existing(self._plan.fleet_name)}
        while groups and self._members is None:
            await self._tick(router)
        # The router may be new, and workers slow to notice if the last one's host vanished without a word.
        expected = {worker for worker, group in groups.items() if group.has_all_ranks and group.node}
        deadline_s = self._now_s + SILENCE_TIMEOUT_S
        while expected - (self._members or {}).keys() and self._now_s < deadline_s:
            await self._tick(router)

        pools = {pool.key: pool for pool in self._plan.pools}
        for worker, group in groups.items():
            info = member.worker if (member := (self._members or {}).get(worker)) else None
            pool = pools.get((info.model, info.role == "prefill")) if info else None
            if pool and info and info.card and group.has_all_ranks and group.node:
                log.info("Adopting worker %s on %s.", worker, info.host)
                outdated = group.label.fingerprint != fingerprint(pool, self._fleet_config)
                self._reconciler.adopt(worker, pool, group.node, outdated, self._now_s, info.state == "draining")
                self._manage(worker, pool, group, group.watch)
                self._workers[worker].lora = info.card.lora
                self._connect(worker, info.address)
            else:
                log.info("Removing worker %s, which an earlier supervisor left.", worker)
                group.close()

    def _carry_out(self, decision: Start | Kill | Retire) -> None:
        match decision:
            case Start(worker, pool):
                placed = [(managed.group.node, managed.pool) for managed in self._workers.values()]
                avoided = {node for node, until_s in self._avoided_until_s.items() if self._now_s < until_s}
                group = Group.start(worker, pool, self._fleet_config, pick_node(pool, self._nodes, placed, avoided))
                self._manage(worker, pool, group, partial(self._start, worker, pool, group))
                if self._rollout and self._rollout.is_trying(pool) and pool not in self._plan.pools:
                    self._withheld.add(worker)
            case Kill(worker, reason):
                self._fail(self._workers[worker].pool, WorkerFailed(f"Worker {worker} {reason}."))
                if node := self._workers[worker].group.node:
                    self._avoided_until_s[node] = self._now_s + AVOID_NODE_S
                self._end(worker)
            case Retire(worker, reason, drain):
                log.info("Worker %s %s, and is to %s.", worker, reason, "drain" if drain else "stop")
                managed = self._workers[worker]
                managed.retired = True
                if not drain:
                    self._end(worker)
                elif managed.dialer:
                    managed.dialer.send(Drain())

    def _fits_without(self, pool: Pool, workers: Container[WorkerId]) -> bool:
        """Whether some node would have room for a worker of this pool, if these workers were gone."""
        placed = [(each.group.node, each.pool) for worker, each in self._workers.items() if worker not in workers]
        return pick_node(pool, self._nodes, placed) is not None

    def _manage(self, worker: WorkerId, pool: Pool, group: Group, run: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Tracks a worker, with a task that awaits `run`, reports any failure, and then cleans up."""

        async def run_to_end() -> None:
            try:
                await run()
                log.info("Worker %s has drained.", worker)
            except WorkerFailed as failure:
                self._fail(pool, failure)
                if failure.no_room:
                    self._reconciler.crowded_out(worker)
            self._end(worker)

        self._workers[worker] = managed = _ManagedWorker(pool, group)
        managed.task = self._tasks.create_task(run_to_end())

    def _fail(self, pool: Pool, failure: WorkerFailed) -> None:
        """Tells any rollout of a worker's failure. It is also reported, unless the worker was on trial."""
        if self._rollout:
            self._rollout.worker_failed(pool, str(failure), failure.no_room)
        if not (self._rollout and self._rollout.is_trying(pool)):
            self._report(f"{pool.model_name}: {failure}" if len(self._plan.model_names) > 1 else str(failure))

    async def _start(self, worker: WorkerId, pool: Pool, group: Group) -> None:
        need = (each * pool.engine.tensor_parallel for each in (pool.cpu_claim, pool.gpu_claim))
        message = "Worker %s waits for Ray to find it a node with %g CPU and %g GPU free."
        reminder = asyncio.get_running_loop().call_later(2 * PLACEMENT_TIMEOUT_S, log.info, message, worker, *need)
        try:
            self._reconciler.placed(worker, node := await group.placed())
        finally:
            reminder.cancel()
        if pool.engine.adapter_store is not None and self._plan.ray_address is not None:
            await self._copy_adapters(worker, node)
        self._connect(worker, await group.bind())
        self._reconciler.listening(worker, self._now_s)
        await group.run()

    async def _copy_adapters(self, worker: WorkerId, node_id: NodeId) -> None:
        """Copies the adapters to a new worker's node. The nodes are listed again, since it may have just joined."""
        self._nodes = await asyncio.to_thread(live_nodes)
        try:
            for node in self._nodes:
                if node.id == node_id:
                    await self.adapters.copy_to(node)
        except SetupError as error:
            raise WorkerFailed(f"Worker {worker} has not got the adapters. {error}") from error

    def _connect(self, worker: WorkerId, address: str) -> None:
        def on_message(message: Pong | DrainAsked) -> None:
            match message:
                case Pong():
                    self._reconciler.answered(worker, message, self._now_s)
                case DrainAsked():
                    self._reconciler.asked_to_drain(worker)
                    self._decisions_due.set()

        self._workers[worker].dialer = Dialer(address, Pong | DrainAsked, on_message)

    def _end(self, worker: WorkerId) -> None:
        managed = self._workers.pop(worker)
        managed.task.cancel()
        managed.group.close()
        if managed.dialer:
            managed.dialer.close()
        self._reconciler.ended(worker, self._now_s)

    async def _watch_nodes(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._nodes = await asyncio.to_thread(live_nodes)
            self._reconciler.evacuate({node.id: node.stops_in_s for node in self._nodes if node.draining}, self._now_s)

    def _on_fleet(self, fleet: Fleet) -> None:
        """Passes the router's list of workers to the reconciler, and resizes the pools that scale."""
        self._members = members = {member.worker.id: member for member in fleet.members}
        for worker, member in members.items():
            if card := member.worker.card:
                if managed := self._workers.get(worker):
                    managed.lora = card.lora
                self._reconciler.loaded(worker, self._now_s)
                busy = member.occupancy.running + member.occupancy.waiting > 0
                self._reconciler.reported(worker, card.identity, card.max_model_len, busy, card.tokenizer)
            if member.worker.state == "draining":
                self._reconciler.draining(worker, self._now_s)
        if self._rollout and self._rollout.stage == "trial":
            return  # no scaling: the rollout may have shrunk a pool to make room, and will set the sizes itself
        for pool, scaler in self._scalers:
            size = self._reconciler.size(pool)
            ready = [
                members[each]
                for each in self._reconciler.members(pool)
                if each in members and members[each].worker.card
            ]
            if (advice := scaler.advise(size, ready, self._now_s)) != size:
                log.info("Scaling %s (%s) from %d to %d workers.", pool.model_name, pool.role, size, advice)
                self._reconciler.resize(pool, advice)


def _scalers_for(plan: Plan) -> list[tuple[Pool, Scaler]]:
    return [(pool, Scaler(pool, plan.delays)) for pool in plan.pools if pool.headroom]
