"""Clients as Ray actors. Ray reads its settings as it is imported, so import this only inside `using_ray`."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...protocol.errors import SetupError
from ..client import ClientSettings
from ..stream import quote
from .coordinator import ClientLost, LoadClient
from .records import Host
from .sender import Sender

_Actor: Any = ray.remote(Sender)


@contextlib.contextmanager
def actors(count: int, hosts: Sequence[str], settings: ClientSettings) -> Iterator[list[tuple[Host, LoadClient]]]:
    """Starts `count` clients as Ray actors. They claim no CPUs, so they fit on a cluster that the workers fill."""
    nodes = list(itertools.islice(itertools.cycle(_nodes(hosts)), count))
    handles = [
        _Actor.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(number, count, settings)
        for number, node in enumerate(nodes)
    ]
    try:
        yield [
            (Host(node["NodeManagerAddress"], _pid(handle, node)), cast(LoadClient, _Remote(handle)))
            for node, handle in zip(nodes, handles, strict=True)
        ]
    finally:
        for handle in handles:
            ray.kill(handle)


def _nodes(hosts: Sequence[str]) -> list[dict[str, Any]]:
    """The nodes for clients, those with the fewest GPUs and CPUs first, to keep out of the workers' way."""
    alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    addresses = sorted({node["NodeManagerAddress"] for node in alive})
    for host in hosts:
        if host not in addresses:
            raise SetupError(f"--client-host {host!r} is not a node of the cluster. It has {', '.join(addresses)}.")
    return sorted(
        (node for node in alive if node["NodeManagerAddress"] in (hosts or addresses)),
        key=lambda node: (node["Resources"].get("GPU", 0), node["Resources"].get("CPU", 0), node["NodeManagerAddress"]),
    )


def _pid(handle: Any, node: dict[str, Any]) -> int:
    try:
        return int(ray.get(handle.pid.remote()))
    except RayError as error:
        raise SetupError(f"No client could start on {node['NodeManagerAddress']}: {quote(str(error))}") from error


class _Remote:
    """Makes an actor's methods look like the `Sender`'s own."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def close(self) -> None:
        """Does nothing: an actor's connections end with its process, and a lost machine must not be waited for."""

    def __getattr__(self, method: str) -> Any:
        async def call(*arguments: object) -> Any:
            try:
                return await getattr(self._handle, method).remote(*arguments)
            except RayTaskError as error:
                raise error.cause from error
            except RayError as error:
                raise ClientLost("its process was killed, or its machine was lost") from error

        return call
