"""The benchmarks' HTTP client for one OpenAI-compatible server."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from ..deploy.console.api_endpoint import ApiEndpoint
from ..protocol.errors import SetupError
from .figures import Timeline
from .stream import RequestError, Stream, error_message, quote
from .workloads import TOKEN_IDS, Message, Request


@dataclass(frozen=True)
class ClientSettings:
    """The model, sampling settings and timeout that every request of a benchmark uses."""

    model: str | None = None  # None takes the server's first
    temperature: float = 0.0
    top_p: float = 1.0
    timeout_s: float = 300.0  # for each event, so a slow answer may take as long as it likes


GREEDY = ClientSettings()


class Server(msgspec.Struct, frozen=True):
    """What a report says of a server."""

    url: str
    model: str | None
    simulated: bool

    def __str__(self) -> str:
        caveat = " (simulated: these figures are not a real model's)" if self.simulated else ""
        return f"{self.url} serves {quote(str(self.model))}{caveat}"


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


@contextlib.asynccontextmanager
async def connect(endpoint: ApiEndpoint, settings: ClientSettings = GREEDY) -> AsyncIterator["Client"]:
    """Yields a `Client` for a server, once it knows which model to ask for."""
    async with aiohttp.ClientSession(
        # A server may close an idle connection just as it is reused, which would read as a failed request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers=endpoint.headers,
        timeout=aiohttp.ClientTimeout(total=None),
    ) as http:
        client = Client(http, endpoint, settings)
        await client.find_model()
        yield client


class Client:
    """Sends streamed completions to one server, and times them."""

    def __init__(self, http: aiohttp.ClientSession, endpoint: ApiEndpoint, settings: ClientSettings) -> None:
        self.endpoint = endpoint
        self.url = endpoint.url
        self.model = settings.model
        self.simulated = False
        self._http = http
        self._settings = settings

    @property
    def server(self) -> Server:
        return Server(self.url, self.model, self.simulated)

    async def find_model(self) -> None:
        """Picks the model to ask for. If a name was given, the server need not be able to list its models."""
        try:
            models = await self._list_models()
        except RequestError as error:
            if self.model is None:
                raise SetupError(f"Cannot list the models at {self.url}/v1/models: {error}") from error
            return
        generators = (entry for entry in models if "generate" in (entry.get("skills") or ["generate"]))
        entry = next((entry for entry in generators if self.model in (None, entry.get("id"))), {})
        self.model = self.model or entry.get("id")
        if not isinstance(self.model, str):
            raise SetupError(f"{self.url}/v1/models lists no model that generates. Name one with --model.")
        self.simulated = any(isinstance(value, str) and "simulated" in value for value in entry.values())

    async def warm_up(self, chat: bool = False) -> None:
        """Sends one unmeasured request, so that one-time costs are paid. No workload repeats its prompt."""
        prompt = [Message("user", "Say hello.")] if chat else random.choices(TOKEN_IDS, k=32)
        try:
            await self.complete(Request(prompt, output_tokens=8))
        except RequestError as error:
            raise SetupError(f"The warm-up request to {self.url} failed: {error}") from error

    async def complete(self, request: Request) -> Timeline:
        """Streams one answer to its end, or raises `RequestError`."""
        body = aiohttp.BytesPayload(self._encode(request), content_type="application/json")
        route = "chat/completions" if request.is_chat else "completions"
        stream = Stream(1 if request.may_stop else request.output_tokens, sent_s=time.perf_counter())
        with self._failures_explained():
            async with (
                asyncio.timeout(self._settings.timeout_s) as stall,
                self._http.post(f"{self.url}/v1/{route}", data=body) as response,
            ):
                await _check_status(response)
                async for line in response.content:
                    if not line.startswith(b"data:"):  # so pings don't hide a stall
                        continue
                    now_s, data = time.perf_counter(), line.removeprefix(b"data:").strip()
                    if data == b"[DONE]":
                        self.simulated |= "simulated" in stream.fingerprint
                        return stream.end(now_s)
                    stream.add(data, now_s)
                    stall.reschedule(asyncio.get_running_loop().time() + self._settings.timeout_s)
        raise RequestError("the stream ended without [DONE]")

    async def _list_models(self) -> list[dict[str, Any]]:
        with self._failures_explained():
            async with asyncio.timeout(self._settings.timeout_s), self._http.get(f"{self.url}/v1/models") as response:
                await _check_status(response)
                body = await response.read()
        try:
            return msgspec.json.decode(body, type=_ModelList).data
        except ValueError as error:
            raise RequestError(f"not a list of models: {quote(body)}") from error

    def _encode(self, request: Request) -> bytes:
        return msgspec.json.encode(
            {
                "model": self.model,
                "messages" if request.is_chat else "prompt": request.prompt,
                "max_tokens": request.output_tokens,
                "ignore_eos": not request.may_stop,
                "temperature": self._settings.temperature,
                "top_p": self._settings.top_p,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        """Turns timeouts and aiohttp's errors into a `RequestError` that says what happened, with no credentials."""
        try:
            yield
        except RequestError as error:
            raise RequestError(self.endpoint.redact(str(error))) from None
        except TimeoutError as error:
            raise RequestError(f"no progress for {self._settings.timeout_s:g} s (--timeout)") from error
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise RequestError("not an HTTP URL, such as http://127.0.0.1:8000") from error
        except aiohttp.ClientConnectorError as error:
            raise RequestError(f"cannot connect ({quote(str(error.os_error))}). Is the server running?") from error
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise RequestError(f"the connection broke: {quote(str(error))}") from error


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        advice = " (check --api-key)" if response.status == 401 else ""
        raise RequestError(f"HTTP {response.status}: {error_message(await response.read())}{advice}")
