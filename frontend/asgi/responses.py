"""HTTP responses: plain JSON, and the answer to a generation, which runs for as long as its client stays."""

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.aggregator import aggregate
from ..core.errors import RequestError
from ..serving.dialect import ResponseWriter
from ..serving.generation import Generation

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


async def departure(receive: Receive) -> None:
    """Returns when the client, whose body has been read, closes its connection."""
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    """Sends no header until a worker has accepted the request, so that a refusal has its proper status."""

    def __init__(
        self, generation: Generation, make_reply: Callable[[str], ResponseWriter], stream: bool, simulated: bool
    ) -> None:
        super().__init__()
        self._generation = generation
        self._make_reply = make_reply
        self._stream = stream
        self._label = [(b"tokenyard-engine", b"simulated")] if simulated else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            with self._generation:
                await self._generation.admission()
                await (self._send_stream(send) if self._stream else self._send_whole(scope, receive, send))
        finally:
            watcher.cancel()

    @cached_property
    def _reply(self) -> ResponseWriter:
        """Made at the first output or failure, since until then the request may move to another model's identity."""
        return self._make_reply(self._generation.fingerprint)

    async def _watch_client(self, receive: Receive) -> None:
        await departure(receive)
        self._generation.abandon()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while self._generation.unfinished:
            await self._generation.news()
        whole = JsonResponse(self._reply.whole(aggregate(self._generation.take())))
        whole.raw_headers += self._label
        await whole(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        """One write for all that is waiting. The last also ends the response."""
        generation = self._generation
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + self._label})
        try:
            while generation.events or generation.unfinished:
                if not generation.events:
                    await generation.news()
                elif (body := self._reply.stream(generation.take())) or not generation.unfinished:
                    await send({"type": "http.response.body", "body": body, "more_body": generation.unfinished > 0})
        except RequestError as error:
            await send({"type": "http.response.body", "body": self._reply.stream_failure(error)})
