"""Writes the middle of a stream straight to its connection, while the response's task sleeps.

To wake that task and go through ASGI's `send` would add much to the cost of a token. The task still writes the head,
the end, and anything that is large or has to wait for the client.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from starlette.types import Scope
from uvicorn.protocols.http.flow_control import FlowControl

STATE_KEY = "tokenyard.client"
"""Where a `Connection` puts its `ClientSocket`, in each request's ASGI state."""


class ClientSocket:
    """A response's direct access to its connection, to write chunks of the body and to learn of a disconnect."""

    __slots__ = ("_flow", "_is_lost", "_on_lost", "_transport")

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport = transport
        self._flow = flow
        self._is_lost = False
        self._on_lost: Callable[[], None] | None = None

    @staticmethod
    def of(scope: Scope) -> "ClientSocket":
        client: ClientSocket = scope["state"][STATE_KEY]
        return client

    def watch(self, on_lost: Callable[[], None]) -> None:
        """Calls `on_lost` when the client has left, which may be at once. The request's body must have been read."""
        self._on_lost = on_lost
        if self._is_lost:
            on_lost()
        else:
            self._flow.resume_reading()  # a large body pauses reading, and only a read detects a disconnect

    def unwatch(self) -> None:
        self._on_lost = None

    def connection_lost(self) -> None:
        self._is_lost = True
        if self._on_lost is not None:
            self._on_lost()

    def has_room(self) -> bool:
        """Whether the client is still there, and is keeping up."""
        return not (self._flow.write_paused or self._is_lost or self._transport.is_closing())

    def write_chunk(self, body: bytes) -> None:
        """Writes one HTTP chunk. The response must have begun, with no `Content-Length`."""
        if body:  # an empty chunk would end the response
            self._transport.write(b"%x\r\n%b\r\n" % (len(body), body))


class DirectStream(Protocol):
    """A response whose events can be written without its task."""

    client: ClientSocket

    def encode_waiting(self) -> bytes:
        """Takes the stream's waiting events and encodes them, or leaves them to its task and returns nothing."""


class DirectWrites:
    """The streams that have new events. They are all written at the end of this turn of the event loop."""

    def __init__(self) -> None:
        self._streams: list[DirectStream] = []

    def add(self, stream: DirectStream) -> None:
        if not self._streams:
            asyncio.get_running_loop().call_soon(self._write_all)
        self._streams.append(stream)

    def _write_all(self) -> None:
        streams, self._streams = self._streams, []
        # All are encoded before any is written, since each write evicts the encoder from the CPU's caches.
        bodies = [stream.encode_waiting() for stream in streams]
        for stream, body in zip(streams, bodies, strict=True):
            stream.client.write_chunk(body)
