"""The supervisor's sockets and clock. It carries out what the `Roster` decides."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable

from ...protocol.generation import Ping, Pong
from ...protocol.routing import HEARTBEAT_S, Fleet, Subscribe, WorkerId
from ...protocol.sockets import Dialer
from ...worker.settings import WorkerSettings
from ..plan import Pool
from .group import Group, WorkerFailed
from .rank import Environment
from .roster import Kill, Roster, Start

log = logging.getLogger(__name__)

TICK_S = HEARTBEAT_S / 2


class Supervisor:
    """Its clock counts ticks, so time in which it was paused or starved is not held against any worker."""

    def __init__(
        self, pools: list[Pool], router_address: str, environment: Environment, report: Callable[[str], None]
    ) -> None:
        """`report` is told, in a sentence, of each worker that fails."""
        self._router_address = router_address
        self._environment = environment
        self._report = report
        self._roster = Roster(pools, _new_id)
        self._several_models = len({pool.model_name for pool in pools}) > 1
        self._now_s = 0.0
        self._lives: dict[WorkerId, asyncio.Task[None]] = {}
        self._links: dict[WorkerId, Dialer[Pong]] = {}

    async def run(self) -> None:
        """Runs until cancelled."""
        with contextlib.closing(Dialer(self._router_address, Fleet, self._note_fleet)) as router:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    router.send(Subscribe())
                    self._tick(tasks)
                    await asyncio.sleep(TICK_S)
                    self._now_s += TICK_S

    def _tick(self, tasks: asyncio.TaskGroup) -> None:
        for link in self._links.values():
            link.send(Ping([]))
        for decision in self._roster.decide(self._now_s):
            match decision:
                case Start(worker, pool):
                    self._lives[worker] = tasks.create_task(self._live(worker, pool))
                case Kill(worker, reason):
                    self._report(f"Worker {worker} {reason}.")
                    self._lives[worker].cancel()

    async def _live(self, worker: WorkerId, pool: Pool) -> None:
        """One worker, from its placement to its end."""
        settings = WorkerSettings(
            worker, pool.model_name, self._router_address, pool.engine, pool.role, max_waiting=pool.max_waiting
        )
        try:
            with contextlib.closing(Group(settings, pool.gpu_claim, self._environment)) as group:
                address = await group.bind()
                self._links[worker] = Dialer(
                    address, Pong, lambda pong: self._roster.answered(worker, pong, self._now_s)
                )
                self._roster.placed(worker, self._now_s)
                await group.run()
            log.info("Worker %s has drained.", worker)
        except WorkerFailed as failure:
            self._report(f"{pool.model_name}: {failure}" if self._several_models else str(failure))
        finally:
            if link := self._links.pop(worker, None):
                link.close()
            del self._lives[worker]
            self._roster.ended(worker, self._now_s)

    def _note_fleet(self, fleet: Fleet) -> None:
        for member in fleet.members:
            if member.worker.card is not None:
                self._roster.loaded(member.worker.id, self._now_s)
            if member.worker.state == "draining":
                self._roster.draining(member.worker.id, self._now_s)


def _new_id(pool: Pool) -> WorkerId:
    """Random, so that it is new even to frontends that have outlived a supervisor."""
    return f"{'worker' if pool.role == 'both' else pool.role}-{secrets.token_hex(4)}"
