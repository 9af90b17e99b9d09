"""The Ray actor: one process of a worker. Its methods run on the main thread, where signals arrive."""

import contextlib
import os
import signal
from collections.abc import Iterator
from functools import partial

from msgspec import Struct, structs

from ...protocol.errors import SetupError
from ...protocol.routing import WorkerId
from ...protocol.secret import use_secret
from ...worker.machine import MemoryShortage, usable_cores
from ...worker.settings import EngineSettings, WorkerSettings
from ..adapters.store import Store
from ..cluster.environment import restore_user_variables
from ..cluster.nodes import NodeId, own_node
from ..logs import LogStyle, log_as
from ..planning.gpus import check_device
from ..planning.plan import Pool
from .memory_share import memory_share


class NoRoom(SetupError):
    """A rank lacks memory only because the other ranks on its node hold part of its share."""


class FleetConfig(Struct, frozen=True):
    """The settings that all the workers of a fleet share."""

    fleet_name: str
    router_address: str
    logs: LogStyle
    secret: str | None

    def __repr__(self) -> str:
        return f"FleetConfig({self.fleet_name!r})"  # Ray quotes arguments in its errors


class Rank:
    """The actor for one tensor-parallel rank of a worker. Its log lines and its process are found by this class's name.

    Torch reads the environment as it is imported, so the worker's code is imported only once that is set.
    """

    def __init__(self, worker: WorkerId, rank: int, pool: Pool, fleet_config: FleetConfig) -> None:
        self._id = worker
        self._rank = rank
        self._pool = pool
        self._fleet_config = fleet_config
        self._node = own_node()
        self._colocated_workers = min(pool.engine.colocated_workers, int(self._node.cpus / pool.cpu_claim))
        self._memory = memory_share(self._colocated_workers) if pool.engine.device == "cpu" else None
        restore_user_variables()
        if self._colocated_workers > usable_cores():
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # threads that spin on a shared core starve each other
        use_secret(fleet_config.secret)
        log_as(f"{worker}/{rank}" if rank else worker, fleet_config.logs)

    def node(self) -> NodeId:
        return self._node.id

    def bind(self) -> tuple[str, str]:
        """On rank 0, creates the worker. Returns its address, and the address at which its other ranks join it."""
        from ...worker.worker import Worker

        pool = self._pool
        self._worker = Worker(
            WorkerSettings(
                self._id,
                pool.model_name,
                self._fleet_config.router_address,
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
        """On rank 0, runs the worker until it has drained."""
        with self._noticing_no_room():
            self._worker.run()

    def follow(self, rendezvous: str) -> None:
        """On the other ranks, computes the steps that rank 0 sends."""
        from ...worker.worker import follow

        with self._noticing_no_room():
            follow(self._engine(), self._rank, rendezvous)

    def wait(self) -> None:
        """Returns once `lead` or `follow` has returned, since an actor runs its calls one at a time."""

    @contextlib.contextmanager
    def _noticing_no_room(self) -> Iterator[None]:
        try:
            yield
        except MemoryShortage as shortage:
            if self._memory and shortage.missing_bytes <= self._memory.withheld_bytes:
                raise NoRoom(f"Worker {self._id} has no memory to load in, beside the others on its node.") from None
            raise

    def _engine(self) -> EngineSettings:
        """The pool's engine settings for this node, after downloading the model here if need be."""
        engine = structs.replace(
            self._pool.engine,
            colocated_workers=self._colocated_workers,
            memory_share_bytes=self._memory.total_bytes if self._memory else None,
        )
        if engine.adapter_store is not None:
            engine = structs.replace(engine, adapter_store=str(Store(engine.adapter_store).folder))
        weights, check = engine.kind != "simulated", partial(check_device, engine.device, engine.kernels)
        for field, hub in ("folder", self._pool.snapshot), ("draft_folder", self._pool.draft_snapshot):
            if hub:
                from ..planning.download import find_model

                folder = find_model(hub.name, hub.commit, hub.cache, weights=weights, before_download=check)
                engine = structs.replace(engine, **{field: str(folder)})
        return engine
