"""HTTP responses: plain JSON, and the response to a generation request, which is cancelled if its client leaves."""

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.aggregator import aggregate
from ..core.errors import RequestError
from ..serving.dialect import HeartbeatWriter, ResponseWriter
from ..serving.generation import Generation

HEARTBEAT_S = 5.0
"""How often a silent stream gets a heartbeat. Proxies commonly close a connection that is silent for 60 s."""

_COMMENT = b": keep-alive\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


async def wait_for_disconnect(receive: Receive) -> None:
    """Returns when the client closes its connection. The request's body must have been read already."""
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    """Runs a `Generation`, and sends its output whole or as a stream.

    No header is sent until a worker has accepted the request, so that a refusal has its proper status.
    """

    def __init__(
        self, generation: Generation, make_writer: Callable[[str], ResponseWriter], stream: bool, simulated: bool
    ) -> None:
        super().__init__()
        self._generation = generation
        self._make_writer = make_writer
        self._stream = stream
        self._engine_header = [(b"tokenyard-engine", b"simulated")] if simulated else []
        self._silent = True  # nothing has been sent since the last check for a heartbeat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            with self._generation:
                await self._generation.wait_until_admitted()
                await (self._send_stream(send) if self._stream else self._send_whole(scope, receive, send))
        finally:
            watcher.cancel()

    @cached_property
    def _writer(self) -> ResponseWriter:
        """The response's writer, made at the first output or failure.

        Until then the request may move to a model of another identity, so its fingerprint is not known.
        """
        return self._make_writer(self._generation.fingerprint)

    async def _watch_client(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        self._generation.abandon()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while self._generation.unfinished:
            await self._generation.next_update()
        whole = JsonResponse(self._writer.whole(aggregate(self._generation.take())))
        whole.raw_headers += self._engine_header
        await whole(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        """Streams the events, with one write for all that are waiting. The last write also ends the response."""
        generation = self._generation
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + self._engine_header})
        heartbeats = asyncio.create_task(self._send_heartbeats(send))
        try:
            while generation.events or generation.unfinished:
                if not generation.events:
                    await generation.next_update()
                elif (body := self._writer.stream(generation.take())) or not generation.unfinished:
                    self._silent = False
                    await send({"type": "http.response.body", "body": body, "more_body": generation.unfinished > 0})
        except RequestError as error:
            await send({"type": "http.response.body", "body": self._writer.stream_failure(error)})
        finally:
            heartbeats.cancel()

    async def _send_heartbeats(self, send: Send) -> None:
        """Fills a stream's silences: in the queue, in prefill, in a failover, and while output is held back."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if self._silent:
                await send({"type": "http.response.body", "body": self._heartbeat(), "more_body": True})
            self._silent = True

    def _heartbeat(self) -> bytes:
        """The dialect's own event if it has one, and otherwise a comment."""
        has_output = "_writer" in vars(self)
        if isinstance(self._writer, HeartbeatWriter):
            return self._writer.heartbeat()
        if not has_output:  # the fingerprint may yet change
            del self._writer
        return _COMMENT
