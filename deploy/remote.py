"""Asks a running server about its fleet, over HTTP."""

from http import HTTPStatus
from urllib.parse import quote

import aiohttp
import msgspec

from ..protocol.errors import SetupError
from ..protocol.routing import State, WorkerId

_TIMEOUT_S = 10


class _Worker(msgspec.Struct):
    state: State


class _Fleet(msgspec.Struct):
    workers: list[_Worker]


class _Error(msgspec.Struct):
    message: str


class _Refusal(msgspec.Struct):
    error: _Error


class NoAnswer(SetupError):
    pass


async def is_healthy(url: str) -> bool:
    status, _ = await _ask("GET", url, "/health")
    return status == HTTPStatus.OK


async def worker_states(url: str, key: str | None = None) -> list[State]:
    _, body = await _ask("GET", url, "/fleet", key)
    return [worker.state for worker in msgspec.json.decode(body, type=_Fleet).workers]


async def drain(url: str, worker: WorkerId) -> None:
    status, body = await _ask("POST", url, f"/fleet/{quote(worker, safe='')}/drain")
    if status == HTTPStatus.ACCEPTED:
        return
    try:
        raise SetupError(msgspec.json.decode(body, type=_Refusal).error.message)
    except msgspec.DecodeError:
        raise SetupError(f"{url} answered {status}, and not as Tokenyard does. Check --url.") from None


async def _ask(method: str, url: str, path: str, key: str | None = None) -> tuple[int, bytes]:
    root = url.rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    timeout = aiohttp.ClientTimeout(_TIMEOUT_S)
    try:
        async with aiohttp.request(method, root + path, headers=headers, timeout=timeout) as response:
            return response.status, await response.read()
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
        raise SetupError(f"{url!r} is not a URL like http://127.0.0.1:8000.") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise NoAnswer(f"No server answers at {url}. Is it running, and is --url right?") from error
