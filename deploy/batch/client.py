"""Sends a batch's requests to a server, and tells the answers that are final from those that are worth another try."""

from collections.abc import Collection, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp
import msgspec
from msgspec import Struct

from ...protocol.errors import SetupError
from ..console.api_endpoint import ApiEndpoint
from ..console.remote import Server
from ..console.terminal import one_line
from .input_file import Request
from .output_file import Response, Result

RETRY_AFTER_S = 1.0
MAX_RETRY_AFTER_S = 30.0

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)  # an answer may wait in a queue, and go on, for any time
_PROPS_TIMEOUT = aiohttp.ClientTimeout(total=10)
_TRY_AGAIN = {
    *(HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS),
    *(HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT),
}
_NO_ACCESS = {HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN}


class RetryLater(NamedTuple):
    """A try that failed because of the server or the network, so that the request should be sent again."""

    reason: str
    retry_after_s: float = RETRY_AFTER_S
    is_busy: bool = False  # the server works, and its queue is full


class _Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class _Refusal(Struct):
    error: dict[str, Any]


class _Props(Struct):
    model_alias: str
    total_slots: int


class BatchClient:
    """A pool of connections to one server, until `aclose`. What would fail every request raises `SetupError`."""

    def __init__(self, url: str, key: str | None, is_own: bool = False) -> None:
        self._server = Server(url, key, is_own=is_own)
        self._endpoint = ApiEndpoint.parse(url, key)
        self.url = self._endpoint.url
        headers = {"Content-Type": "application/json", **self._endpoint.headers}
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=not is_own), headers=headers)

    async def aclose(self) -> None:
        await self._session.close()

    async def models(self) -> list[str]:
        """The server's models. It is not tried again, so it shows at once whether the address and the key are right."""
        return [model.id for model in await self._server.models()]

    async def slots(self, models: Collection[str]) -> int | None:
        """How many sequences the models' workers run at once, or None if the server cannot say now."""
        by_model = {}
        for model in models:
            reply = await self._exchange("GET", "/v1/props", params={"model": model}, timeout=_PROPS_TIMEOUT)
            if isinstance(reply, RetryLater):
                return None
            try:
                props = msgspec.json.decode(reply.body, type=_Props)
            except ValueError:
                raise SetupError(
                    f"{self.url} cannot say how many requests {model!r} takes at once. {self._message(reply)} "
                    "Mend the `model` in the input or, if the server is not Tokenyard's own, give --max-inflight."
                ) from None
            by_model[props.model_alias] = props.total_slots
        return sum(by_model.values())

    async def answer(self, request: Request) -> Result | RetryLater:
        reply = await self._exchange("POST", request.url, data=msgspec.json.encode(request.body), timeout=_TIMEOUT)
        if isinstance(reply, RetryLater):
            return reply
        error = None if reply.status == HTTPStatus.OK else self._error(reply)
        try:
            body = msgspec.json.format(reply.body, indent=-1)  # on one line
        except ValueError:
            if reply.status < HTTPStatus.BAD_REQUEST:
                raise SetupError(f"{self.url} answered {reply.status}, and not in JSON. Check --url.") from None
            body = b"null"
        response = Response(reply.status, reply.headers.get("X-Request-Id", ""), msgspec.Raw(body))
        return Result(request.result_id, request.custom_id, response, error)

    async def _exchange(self, method: str, path: str, **options: Any) -> _Reply | RetryLater:
        try:
            async with self._session.request(method, self.url + path, allow_redirects=False, **options) as response:
                reply = _Reply(response.status, response.headers, await response.read())
        except (aiohttp.ClientError, TimeoutError):
            return RetryLater(f"No server answers at {self.url}.")
        if reply.status in _NO_ACCESS:
            raise SetupError(f"{self.url} refuses the batch. {self._message(reply)}")
        if reply.status not in _TRY_AGAIN:
            return reply
        asked = reply.headers.get("Retry-After", "")
        retry_after_s = min(max(float(asked) if asked.isdecimal() else 0, RETRY_AFTER_S), MAX_RETRY_AFTER_S)
        return RetryLater(self._message(reply), retry_after_s, is_busy=reply.status == HTTPStatus.TOO_MANY_REQUESTS)

    def _error(self, reply: _Reply) -> dict[str, Any]:
        """The error in a response, or one that gives its status if it has none, as when a proxy wrote it."""
        try:
            return msgspec.json.decode(reply.body, type=_Refusal).error
        except ValueError:
            return {"code": None, "message": f"The answer had the status {reply.status}."}

    def _message(self, reply: _Reply) -> str:
        return one_line(self._endpoint.redact(str(self._error(reply).get("message"))))
