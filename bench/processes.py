"""Finds the processes of a server on this machine, so that they can be timed or signalled."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
import psutil

from ..deploy.console.api_endpoint import ApiEndpoint
from ..protocol.errors import SetupError


class Router(msgspec.Struct):
    pid: int | None  # None while the frontend has no answer from it


class Worker(msgspec.Struct):
    state: str
    pid: int  # on its own machine, or in its own container
    blocks_in_use: int


class Fleet(msgspec.Struct):
    """The fields of a server's /fleet that the benchmarks read."""

    router: Router
    workers: list[Worker]


async def read_fleet(endpoint: ApiEndpoint) -> Fleet | None:
    """The server's /fleet, or None if the server is not Tokenyard."""
    try:
        async with aiohttp.request("GET", f"{endpoint.url}/fleet", headers=endpoint.headers) as response:
            return msgspec.json.decode(await response.read(), type=Fleet)
    except msgspec.DecodeError:
        return None
    except aiohttp.ClientError as error:
        raise SetupError(f"{endpoint.url}/fleet gave no answer: {error}") from error


def listeners(url: str) -> list[int]:
    """The pids of the user's processes that listen on the URL's port."""
    port = urlsplit(url).port or 80
    return [
        pid
        for pid in psutil.pids()
        if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in _connections(pid))
    ]


def is_connected(pid: int, others: Iterable[int]) -> bool:
    """Whether a TCP connection has this process at one end, and one of `others` at the other."""
    far_ends = {(each.raddr, each.laddr) for other in others for each in _connections(other)}
    return any((each.laddr, each.raddr) in far_ends for each in _connections(pid))


def cpu_time_s(processes: Iterable[psutil.Process]) -> float:
    """The CPU time that some processes have used so far, together."""
    return sum(times.user + times.system for times in (process.cpu_times() for process in processes))


def _connections(pid: int) -> list[Any]:
    try:
        return psutil.Process(pid).net_connections("tcp")
    except psutil.Error:  # it is another user's, or has exited
        return []
