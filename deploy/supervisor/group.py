"""One worker as Ray sees it: an actor for each rank, placed together and ended together.

The actors are named and detached, so they go on serving without their supervisor, and the next one can find them.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Awaitable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple, Self

import msgspec
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util import get_placement_group, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...protocol.errors import SetupError
from ...protocol.routing import WorkerId
from ..cluster.nodes import NodeId
from ..planning.plan import Pool
from .rank import FleetConfig, NoRoom, Rank

log = logging.getLogger(__name__)

_Actor: Any = ray.remote(Rank)


class WorkerFailed(Exception):
    """A worker could not start, or has died. The message is for the user."""

    def __init__(self, message: str, no_room: bool = False) -> None:
        super().__init__(message)
        self.no_room = no_room  # it could have loaded, but for the other workers on its node


class Label(NamedTuple):
    """The name of a worker's placement group."""

    fleet_name: str
    worker: WorkerId
    fingerprint: str

    def __str__(self) -> str:
        return "/".join(("tokenyard", *self))


def fingerprint(pool: Pool, fleet_config: FleetConfig) -> str:
    """A hash of a worker's settings, by which a later supervisor finds it outdated. Its pool's size is left out."""
    settings = msgspec.msgpack.encode(
        [version("tokenyard"), pool.one_worker, fleet_config.router_address, fleet_config.logs]
    )
    return hashlib.blake2b(settings, digest_size=6).hexdigest()


class Group:
    """One worker's placement group and actors.

    Ray's own restarts are not used: Ray would bring back one rank alone, which the other ranks cannot rejoin.
    """

    def __init__(self, label: Label, placement: Any, ranks: list[Any], node: NodeId | None) -> None:
        self.label = label
        self.node = node  # until Ray has placed it, the one that it asked for
        self._placement = placement
        self._ranks = ranks

    @classmethod
    def start(cls, worker: WorkerId, pool: Pool, fleet_config: FleetConfig, node: NodeId | None) -> Self:
        """Asks Ray for a new worker, on `node` if it has room. Until placed, it is a demand for Ray's autoscaler."""
        label = Label(fleet_config.fleet_name, worker, fingerprint(pool, fleet_config))
        bundles = [{"CPU": pool.cpu_claim, "GPU": pool.gpu_claim}] * pool.engine.tensor_parallel
        placement = placement_group(bundles, "STRICT_PACK", str(label), "detached", _soft_target_node_id=node)
        ranks = [
            _Actor.options(
                name=f"{worker}/{rank}",
                lifetime="detached",
                num_cpus=pool.cpu_claim,
                num_gpus=pool.gpu_claim,
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement, rank),
            ).remote(worker, rank, pool, fleet_config)
            for rank in range(len(bundles))
        ]
        return cls(label, placement, ranks, node)

    @classmethod
    def find_existing(cls, fleet_name: str) -> Iterator[Self]:
        """This fleet's groups that Ray already has. A group that has lost a rank has none, and can only be closed."""
        for record in placement_group_table().values():
            match record["name"].split("/"):
                case ["tokenyard", fleet, worker, settings] if fleet == fleet_name and record["state"] != "REMOVED":
                    try:
                        ranks = [ray.get_actor(f"{worker}/{rank}") for rank in record["bundles"]]
                    except ValueError:
                        ranks = []
                    node = record["bundles_to_node_id"].get(0) or None
                    yield cls(Label(fleet, worker, settings), get_placement_group(record["name"]), ranks, node)

    @property
    def has_all_ranks(self) -> bool:
        return bool(self._ranks)

    async def placed(self) -> NodeId:
        """Waits until Ray has placed the worker, and returns its node."""
        with self._explaining_failure():
            self.node = node = str(await self._ranks[0].node.remote())
        return node

    async def bind(self) -> str:
        """Waits until the worker's node has the model, and returns the worker's address."""
        with self._explaining_failure():
            address, self._rendezvous = await self._ranks[0].bind.remote()
        return str(address)

    async def run(self) -> None:
        """Runs the worker until it has drained. Raises `WorkerFailed` as soon as any rank fails."""
        leader, *followers = self._ranks
        await self._wait_for_leader(leader.lead.remote(), *(rank.follow.remote(self._rendezvous) for rank in followers))

    async def watch(self) -> None:
        """Waits until an adopted worker has drained. Raises `WorkerFailed` as soon as any rank fails."""
        await self._wait_for_leader(*(rank.wait.remote() for rank in self._ranks))

    def close(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)
        remove_placement_group(self._placement)

    async def _wait_for_leader(self, *calls: Awaitable[None]) -> None:
        """Waits for the first rank's call to return, or for any rank's to fail."""
        leader, *followers = map(asyncio.ensure_future, calls)
        try:
            with self._explaining_failure():
                for ending in asyncio.as_completed([leader, *followers]):
                    await ending
                    if leader.done():
                        leader.result()
                        return
        finally:
            for call in [leader, *followers]:
                call.cancel()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        """Turns Ray's errors into a `WorkerFailed` that a user can read."""
        worker = self.label.worker
        try:
            yield
        except RayTaskError as error:
            if isinstance(error.cause, SetupError):
                raise WorkerFailed(str(error.cause), isinstance(error.cause, NoRoom)) from error
            log.error("%s", error)
            raise WorkerFailed(f"Worker {worker} crashed: {error.cause!r}.") from error
        except RayError as error:
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                advice = f"Install Tokenyard {version('tokenyard')} on its node, if that has another release or none."
                raise WorkerFailed(f"Worker {worker} did not start: {cause}. {advice}") from error
            raise WorkerFailed(f"Worker {worker} died: it was killed, ran out of memory, or lost its node.") from error
