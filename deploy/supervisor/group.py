"""One worker as Ray sees it: an actor for each rank, placed together and ended together."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...protocol.errors import SetupError
from ...worker.settings import WorkerSettings
from .rank import Environment, Rank

log = logging.getLogger(__name__)

_Actor: Any = ray.remote(Rank)

_CPUS = 0.5  # of the one that Ray has for each rank, so a replacement can start beside a worker that is draining


class WorkerFailed(Exception):
    """The message is for the user."""


class Group:
    """Ray restarts nothing here: it would bring back one rank alone, which the others cannot rejoin."""

    def __init__(self, settings: WorkerSettings, gpus: float, environment: Environment) -> None:
        """`gpus` is what each rank claims, which is a fraction where it shares one."""
        ranks = settings.engine.tensor_parallel
        self._id = settings.id
        self._placement = placement_group([{"CPU": _CPUS, "GPU": gpus}] * ranks, strategy="STRICT_PACK")
        self._ranks = [
            _Actor.options(
                num_cpus=_CPUS,
                num_gpus=gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, rank),
            ).remote(settings, rank, environment)
            for rank in range(ranks)
        ]

    async def bind(self) -> str:
        """Waits for Ray to place the worker, and returns its address."""
        with self._explaining_failure():
            address, self._rendezvous = await self._ranks[0].bind.remote()
        return str(address)

    async def run(self) -> None:
        """Returns once the worker has drained. Raises `WorkerFailed` as soon as any rank fails."""
        leader = asyncio.ensure_future(self._ranks[0].lead.remote())
        followers = [asyncio.ensure_future(rank.follow.remote(self._rendezvous)) for rank in self._ranks[1:]]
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

    def close(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)
        remove_placement_group(self._placement)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except RayTaskError as error:
            if isinstance(error.cause, SetupError):
                raise WorkerFailed(str(error.cause)) from error
            log.error("%s", error)
            raise WorkerFailed(f"Worker {self._id} crashed: {error.cause!r}.") from error
        except RayError as error:
            raise WorkerFailed(f"Worker {self._id} died: it was killed, or ran out of memory.") from error
