"""The Ray actor: one process of a worker. Its methods run on the main thread, where signals arrive."""

import os
import signal

from msgspec import Struct, structs

from ...protocol.routing import WorkerId
from ...protocol.secret import use_secret
from ...worker.machine import usable_cores
from ...worker.settings import EngineSettings, WorkerSettings
from ..cluster.environment import restore_users_own
from ..cluster.nodes import NodeId, own_node
from ..logs import LogStyle, log_as
from ..plan import Pool


class FleetConfig(Struct, frozen=True):
    """What is the same for every worker of a fleet."""

    fleet_name: str
    router_address: str
    logs: LogStyle
    secret: str | None

    def __repr__(self) -> str:
        return f"Surroundings({self.fleet_name!r})"  # Ray quotes arguments in its errors


class Rank:
    """Torch reads the environment as it is imported, so the worker's code is imported only once that is set."""

    def __init__(self, worker: WorkerId, rank: int, pool: Pool, surroundings: FleetConfig) -> None:
        self._id = worker
        self._rank = rank
        self._pool = pool
        self._surroundings = surroundings
        self._node = own_node()
        self._neighbours = min(pool.engine.neighbours, int(self._node.cpus / pool.cpu_claim))
        restore_users_own()
        if self._neighbours > usable_cores():
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # threads that spin on a shared core starve each other
        use_secret(surroundings.secret)
        log_as(f"{worker}/{rank}" if rank else worker, surroundings.logs)

    def node(self) -> NodeId:
        return self._node.id

    def bind(self) -> tuple[str, str]:
        """For rank 0. Returns where the worker answers, and where its other ranks meet it."""
        from ...worker.worker import Worker

        pool = self._pool
        self._worker = Worker(
            WorkerSettings(
                self._id,
                pool.model_name,
                self._surroundings.router_address,
                self._engine(),
                pool.role,
                self._node.address,
                pool.max_waiting,
                pool.encrypt_blocks,
            )
        )
        signal.signal(signal.SIGTERM, lambda *_: self._worker.drain())
        return self._worker.address, self._worker.rendezvous

    def lead(self) -> None:
        """Returns once the worker has drained."""
        self._worker.run()

    def follow(self, rendezvous: str) -> None:
        from ...worker.worker import follow

        follow(self._engine(), self._rank, rendezvous)

    def wait(self) -> None:
        """An actor takes its calls in turn, so this returns when `lead` or `follow` has."""

    def _engine(self) -> EngineSettings:
        """As it is on this node."""
        engine = structs.replace(self._pool.engine, neighbours=self._neighbours)
        if snapshot := self._pool.snapshot:
            from ..download import find_model

            folder = find_model(snapshot.name, snapshot.commit, weights=engine.kind != "simulated")
            return structs.replace(engine, folder=str(folder))
        return engine
