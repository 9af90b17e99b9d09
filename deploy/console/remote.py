"""A running server's HTTP API, as far as the commands need it. Every failure is a `SetupError`."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from msgspec import Struct

from ...protocol.errors import SetupError
from ...protocol.routing import Role, State, WorkerId
from .api_endpoint import ApiEndpoint
from .terminal import one_line

Shape = TypeVar("Shape")

_TIMEOUT = aiohttp.ClientTimeout(total=10)
_STREAM_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)  # an answer may wait in a queue, and go on, for any time


class NoAnswer(SetupError):
    """The server could not be reached, or stopped answering. It may be starting or restarting."""


class Worker(Struct):
    id: WorkerId
    model: str
    role: Role
    state: State
    host: str
    running: int
    waiting: int
    blocks_total: int
    blocks_in_use: int
    blocks_fetched: int
    blocks_cached: int = 0
    simulated: bool = False
    fallbacks: tuple[str, ...] = ()


class Fleet(Struct):
    workers: list[Worker]


class Model(Struct):
    id: str
    skills: list[str] | None = None
    max_model_len: int | None = None
    alias_of: str | None = None
    parent: str | None = None  # an adapter's base model

    @property
    def can_chat(self) -> bool:
        return self.skills is None or "chat" in self.skills


class Message(Struct):
    role: str
    content: str | list[dict[str, object]]


class ChatRequest(Struct, omit_defaults=True):
    model: str | None
    messages: list[Message]
    max_tokens: int | None = None
    temperature: float | None = None
    stream: bool = False


class Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class Choice(Struct):
    delta: Delta
    finish_reason: str | None = None


class Timings(Struct):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_per_second: float


class _Error(Struct):
    message: str


class Chunk(Struct):
    choices: list[Choice] = []
    timings: Timings | None = None  # comes with the finish
    error: _Error | None = None


class _Refusal(Struct):
    error: _Error


class _Reloaded(Struct):
    message: str


class _Models(Struct):
    data: list[Model]


class Server:
    """A client for one running server."""

    def __init__(self, url: str, key: str | None = None, key_flag: str = "--api-key", is_own: bool = False) -> None:
        """With `is_own`, this process holds the server's listening socket, so no certificate has to vouch for it."""
        self._verifies = not is_own
        self._endpoint = ApiEndpoint.parse(url, key)
        self.url = self._endpoint.url
        self._key_flag = key_flag

    async def is_healthy(self) -> bool:
        async with self._open("GET", "/health", expect=None) as response:
            return response.status == HTTPStatus.OK

    async def fleet(self) -> tuple[Fleet, Any]:
        """The answer to GET /fleet, both as the fields that the commands use and as the whole JSON."""
        async with self._open("GET", "/fleet") as response:
            body = await response.read()
        return self._decode(body, Fleet), self._decode(body, object)

    async def models(self) -> list[Model]:
        """The served models, without their adapters."""
        return [model for model in await self.models_and_adapters() if model.parent is None]

    async def models_and_adapters(self) -> list[Model]:
        async with self._open("GET", "/v1/models") as response:
            return [model for model in self._decode(await response.read(), _Models).data if model.alias_of is None]

    async def chat_model(self, name: str | None = None) -> Model:
        """The named model, which must be able to chat. With no name, the first that can."""
        if name:
            async with self._open("GET", f"/v1/models/{quote(name)}") as response:
                if not (model := self._decode(await response.read(), Model)).can_chat:
                    raise SetupError(f"{one_line(model.id)} cannot chat. Give another --model, or leave it out.")
                return model
        models = await self.models()
        for model in models:
            if model.can_chat:
                return model
        raise SetupError(f"No model at {self.url} can chat. It has: {one_line(', '.join(each.id for each in models))}.")

    async def drain(self, worker: WorkerId) -> None:
        async with self._open("POST", f"/fleet/{quote(worker, safe='')}/drain", expect=HTTPStatus.ACCEPTED):
            pass

    async def reload(self) -> str:
        """Has the fleet reload, and returns its account of what has changed."""
        async with self._open("POST", "/fleet/reload", timeout=_STREAM_TIMEOUT) as response:
            return one_line(self._decode(await response.read(), _Reloaded).message)

    async def chat(self, request: ChatRequest) -> AsyncGenerator[Chunk, None]:
        body = msgspec.to_builtins(msgspec.structs.replace(request, stream=True))
        async with self._open("POST", "/v1/chat/completions", body, timeout=_STREAM_TIMEOUT) as response:
            with contextlib.suppress(aiohttp.ClientError):
                async for line in response.content:
                    field, _, data = line.partition(b":")
                    if data.strip() == b"[DONE]":
                        return
                    if field == b"data":
                        if (chunk := self._decode(data, Chunk)).error is not None:
                            raise SetupError(one_line(self._endpoint.redact(chunk.error.message)))
                        yield chunk
        raise NoAnswer(f"The connection to {self.url} ended before the answer did.")

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: object = None,
        expect: HTTPStatus | None = HTTPStatus.OK,
        timeout: aiohttp.ClientTimeout = _TIMEOUT,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with aiohttp.request(
                method, self.url + path, json=body, headers=self._endpoint.headers, timeout=timeout, ssl=self._verifies
            ) as response:
                if expect not in (None, response.status):
                    raise self._refusal(response.status, await response.read())
                yield response
        except aiohttp.ClientSSLError as error:
            untrusted = isinstance(error, aiohttp.ClientConnectorCertificateError)
            advice = (
                "For a certificate of your own, set SSL_CERT_FILE to its issuer's." if untrusted else "Is it http://?"
            )
            raise SetupError(
                f"No secure connection to {self.url} could be made: {error.__cause__}. {advice}"
            ) from error
        except (ValueError, aiohttp.NonHttpUrlClientError) as error:
            raise SetupError(f"{self.url!r} is not a URL like http://127.0.0.1:8000.") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            may_have_tls = self.url.startswith("http:") and not isinstance(error, aiohttp.ClientConnectorError)
            advice = " If it has a certificate, use https://." if may_have_tls else ""
            raise NoAnswer(f"No server answers at {self.url}. Is it running, and is --url right?{advice}") from error

    def _refusal(self, status: int, body: bytes) -> SetupError:
        """The error to show the user for a response with an unexpected status."""
        try:
            message = one_line(self._endpoint.redact(msgspec.json.decode(body, type=_Refusal).error.message))
        except ValueError:
            if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                return NoAnswer(f"{self.url} answered {status}. It may be full, or restarting behind a proxy.")
            return SetupError(f"{self.url} answered {status}, and not as Tokenyard does. Check --url.")
        if status == HTTPStatus.UNAUTHORIZED:
            problem = (
                "does not accept this key. Check" if self._endpoint.authorization else "asks for a key. Give it with"
            )
            message = f"{self.url} {problem} {self._key_flag}."
        return SetupError(message)

    def _decode(self, body: bytes, shape: type[Shape]) -> Shape:
        try:
            return msgspec.json.decode(body, type=shape)
        except ValueError:
            raise SetupError(f"{self.url} answered, but not as Tokenyard does. Check --url.") from None
