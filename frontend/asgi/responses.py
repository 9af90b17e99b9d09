"""HTTP responses: plain JSON, and the response to a generation request, which is cancelled if its client leaves."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.aggregator import Aggregator
from ..core.errors import ClientLeft, RequestError
from ..serving.dialect import HeartbeatWriter, ResponseWriter
from ..serving.generation import Generation
from ..serving.json_pieces import pieces
from .direct_writes import ClientSocket, DirectWrites

HEARTBEAT_S = 5.0
"""How often a silent stream gets a heartbeat. Proxies commonly close a connection that is silent for 60 s."""

TURN_S = 0.005
"""How long a response may keep the event loop while it is encoded, before the other requests get a turn."""

WRITE_BYTES = 2**20
"""A long body is written this much at a time. A whole answer that is longer has no `Content-Length`."""

MAX_DIRECT_EVENTS = 16
"""The most events that `DirectWrites` encodes for one stream. More go to its task, which yields while it encodes."""

_COMMENT = b": keep-alive\n\n"
_JSON_TYPE = (b"content-type", b"application/json")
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
        self,
        generation: Generation,
        make_writer: Callable[[str], ResponseWriter],
        stream: bool,
        simulated: bool,
        direct_writes: DirectWrites,
    ) -> None:
        super().__init__()
        self._generation = generation
        self._make_writer = make_writer
        self._stream = stream
        self._direct_writes = direct_writes
        self._engine_header = [(b"tokenyard-engine", b"simulated")] if simulated else []
        self._silent = True  # nothing has been sent since the last check for a heartbeat
        self._heartbeat_due = False
        self._head_sent = False
        self._client_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._stream:
            self._generation.answer_whole()
        self.client = ClientSocket.of(scope)
        self.client.watch(self._on_client_left)
        try:
            with self._generation:
                await self._generation.wait_until_admitted()
                await (self._send_stream(send) if self._stream else self._send_whole(send))
        finally:
            self.client.unwatch()

    def encode_waiting(self) -> bytes:
        """Takes the waiting events for `DirectWrites`, and encodes them, unless the task has to write them."""
        generation = self._generation
        if generation.on_progress is None or not generation.events:  # the task has woken, or they have been written
            return b""
        if not (generation.unfinished and len(generation.events) <= MAX_DIRECT_EVENTS and self.client.has_room()):
            generation.wake()
            return b""
        try:
            body = b"".join(self._writer.stream(generation.take()))
        except Exception as bug:  # fail only this request, and not the others that are written with it
            generation.fail(bug)
            return b""
        if body:
            self._silent = self._heartbeat_due = False
        return body

    @cached_property
    def _writer(self) -> ResponseWriter:
        """The response's writer, made at the first output or failure.

        Until then the request may move to a model of another identity, so its fingerprint is not known.
        """
        return self._make_writer(self._generation.fingerprint)

    def _on_client_left(self) -> None:
        self._client_left = True
        self._generation.abandon()

    async def _send_whole(self, send: Send) -> None:
        generation, aggregator = self._generation, Aggregator()
        aggregator.add(generation.take())
        while aggregator.answer is None:
            generation.check_size()
            await generation.next_update()
            aggregator.add(generation.take())
        rest = await self._send_full_writes(send, pieces(self._writer.whole(aggregator.answer)))
        if not self._head_sent:
            await self._send_head(send, [(b"content-length", b"%d" % len(rest)), _JSON_TYPE])
        await send({"type": "http.response.body", "body": rest})

    async def _send_stream(self, send: Send) -> None:
        """Streams the events, with one write for all that are waiting. The last write also ends the response."""
        generation = self._generation
        await self._send_head(send, _STREAM_HEADERS)
        self._silence_check = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._check_silence)
        try:
            while generation.events or generation.unfinished:
                if generation.events:
                    more = generation.unfinished > 0  # as of these events
                    if (rest := await self._send_full_writes(send, self._writer.stream(generation.take()))) or not more:
                        self._silent = self._heartbeat_due = False
                        await send({"type": "http.response.body", "body": rest, "more_body": more})
                elif self._heartbeat_due:
                    self._heartbeat_due = False
                    await send({"type": "http.response.body", "body": self._heartbeat(), "more_body": True})
                else:
                    if generation.has_small_events:
                        generation.on_progress = partial(self._direct_writes.add, self)
                    try:
                        await generation.next_update()
                    finally:
                        generation.on_progress = None
        except RequestError as error:
            await send({"type": "http.response.body", "body": self._writer.stream_failure(error)})
        finally:
            self._silence_check.cancel()

    async def _send_head(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        self._head_sent = True
        await send({"type": "http.response.start", "status": 200, "headers": headers + self._engine_header})

    async def _send_full_writes(self, send: Send, body: Iterable[bytes]) -> bytes:
        """Encodes a part of the body, sends each `WRITE_BYTES` of it, and returns the rest.

        A send waits while the client is behind, so nothing is encoded much before the client can take it.
        """
        unsent, unsent_bytes, turn_ends_s = [], 0, time.monotonic() + TURN_S
        for piece in body:
            unsent.append(piece)
            if (unsent_bytes := unsent_bytes + len(piece)) >= WRITE_BYTES:
                if not self._head_sent:
                    await self._send_head(send, [_JSON_TYPE])
                await send({"type": "http.response.body", "body": b"".join(unsent), "more_body": True})
                unsent, unsent_bytes = [], 0
            if time.monotonic() > turn_ends_s:
                await asyncio.sleep(0)
                if self._client_left:
                    raise ClientLeft("The client closed the connection.")
                turn_ends_s = time.monotonic() + TURN_S
        return b"".join(unsent)

    def _check_silence(self) -> None:
        """Asks for a heartbeat if nothing was sent since the last check, as during a queue, prefill or a failover."""
        self._silence_check = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._check_silence)
        if self._silent:
            self._heartbeat_due = True
            self._generation.wake()
        self._silent = True

    def _heartbeat(self) -> bytes:
        """The dialect's own event if it has one, and otherwise a comment."""
        has_output = "_writer" in vars(self)
        if isinstance(self._writer, HeartbeatWriter):
            return self._writer.heartbeat()
        if not has_output:  # the fingerprint may yet change
            del self._writer
        return _COMMENT
