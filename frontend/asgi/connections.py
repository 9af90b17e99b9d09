"""HTTP/1.1 connections, with a limit on their number and timeouts for clients that stall.

One periodic task, `sweep`, checks every connection's timeout, so that no request and no write pays for a timer.
"""

import asyncio
import contextlib
import fcntl
import logging
import resource
import sys
import termios
import time
from collections.abc import Iterable
from http import HTTPStatus
from typing import NamedTuple, NoReturn

import httptools
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ...protocol.rate_limited_log import RateLimitedLog
from .direct_writes import STATE_KEY, ClientSocket
from .middleware import PROBES

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 * 2**10

HEAD_S = 60  # for a request's headers to arrive
BODY_S = 300  # for its body to arrive
UNREAD_S = 60  # for a client to read any of a response that is waiting
SWEEP_S = 1.0

SPARE_CONNECTIONS = 32
SPARE_S = 1.0
"""How long a spare connection has to send its request.

Past the limit, up to `SPARE_CONNECTIONS` more are accepted for one request each, so that a full frontend still answers
its probes.
"""

_FULL = "This server has as many connections as it can hold. Try again shortly."

_rate_limited_log = RateLimitedLog()


def max_connections() -> int:
    """The limit on clients' connections. A quarter of the descriptors is kept for workers and grammar checkers."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return descriptors * 3 // 4 - SPARE_CONNECTIONS


class ClientWait(NamedTuple):
    """What the server is waiting for a client to do, and for how long. The timeout restarts when this value changes."""

    limit_s: float
    missing: str | None = None  # the part of a request that has yet to arrive
    unread_bytes: int = 0


class Connection(HttpToolsProtocol):
    """Uvicorn's HTTP protocol, with timeouts, limits on headers and on connections, and no protocol upgrades."""

    _wait: ClientWait | None = None
    _since_s = 0.0
    _head_bytes = 0  # received since the last byte of a body, so a chunked body's trailers count too
    _spare = False  # whether it was accepted past the limit

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]  # as in uvicorn
        super().connection_made(transport)
        self._client_socket = ClientSocket(transport, self.flow)
        self.app_state = {STATE_KEY: self._client_socket}
        if (excess := len(self.connections) - (limit := max_connections())) > 0:
            _rate_limited_log.warn("Refusing connections past the limit of %d. For more, raise `ulimit -Hn`.", limit)
            self._spare, self.app = True, self._answer_spare
            if excess > SPARE_CONNECTIONS:
                self._hang_up(HTTPStatus.SERVICE_UNAVAILABLE, _FULL)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._client_socket.connection_lost()

    def data_received(self, data: bytes) -> None:
        scope = self.scope
        self._head_bytes += len(data)
        self._parse(data)
        if self.scope is not scope:  # another request has begun
            self._wait = None
            has_whole_heads = self.cycle is not None and not self.cycle.response_complete
            self._head_bytes = 0 if has_whole_heads else min(self._head_bytes, len(data))
        if self._head_bytes > MAX_HEAD_BYTES:
            status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
            self._refuse(status, f"The headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def check(self, now_s: float) -> None:
        """Closes the connection if the client's time is up. That cancels its request, as if the client had left."""
        if (wait := self._current_wait()) != self._wait:
            self._wait, self._since_s = wait, now_s
        elif wait is not None and now_s - self._since_s >= wait.limit_s:
            if wait.unread_bytes:
                log.info("Cut off a client that had read nothing for %g s.", wait.limit_s)
                self.transport.abort()
            elif self._spare:
                self._hang_up(HTTPStatus.SERVICE_UNAVAILABLE, _FULL)
            elif wait.missing:
                self._refuse(HTTPStatus.REQUEST_TIMEOUT, f"The {wait.missing} did not arrive in {wait.limit_s:g} s.")
            else:
                self.transport.abort()

    def _parse(self, data: bytes) -> None:
        """Feeds the parser. A request with an `Upgrade` header, such as Java's offer of HTTP/2, is served without it.

        The parser stops at the end of such a request's headers, and would take its body for the new protocol. So the
        head is fed again, without that header, to a new parser.
        """
        self._unset_keepalive_if_required()
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self._refuse(HTTPStatus.BAD_REQUEST, "The request is not valid HTTP/1.1.")
            except httptools.HttpParserUpgrade as stop:
                if b"upgrade" not in dict(self.headers):
                    return self._refuse(HTTPStatus.BAD_REQUEST, "This server is no proxy, and takes no CONNECT.")
                data = self._head_without_upgrade() + data[stop.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                # As in uvicorn's own parser: what follows a `Connection: close` request is dropped, and is no error.
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _should_upgrade(self) -> bool:
        """Keeps uvicorn from starting a request with an `Upgrade` header, which `_parse` is about to feed again."""
        return True

    def _head_without_upgrade(self) -> bytes:
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([first, *headers, b"", b""])

    async def _answer_spare(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The application of a connection past the limit: it answers a probe, and anything else with a 503."""
        self.cycle.keep_alive = False
        while (await receive()).get("more_body"):  # to close with a body unread would reset the connection
            pass
        refusal = PlainTextResponse(_FULL, HTTPStatus.SERVICE_UNAVAILABLE)
        await (self.config.loaded_app if scope["path"] in PROBES else refusal)(scope, receive, send)

    def _current_wait(self) -> ClientWait | None:
        """What the client has yet to do, or None if the client is waiting for the server."""
        if unread_bytes := self.transport.get_write_buffer_size():
            if connection := self.transport.get_extra_info("socket"):  # a TLS transport loses it as it closes
                unread_bytes += queued_in_kernel(connection.fileno())
            return ClientWait(UNREAD_S, unread_bytes=unread_bytes)
        if self._spare:
            return ClientWait(SPARE_S) if self.cycle is None or self.cycle.more_body else None
        if self.cycle is None or self.cycle.response_complete:
            return ClientWait(HEAD_S, "headers") if self._in_head() else ClientWait(self.config.timeout_keep_alive)
        return ClientWait(BODY_S, "body") if self.cycle.more_body and not self.pipeline else None

    def _in_head(self) -> bool:
        """Whether a request has begun to arrive, and its headers have not yet ended.

        Uvicorn makes a scope at a request's first byte, and a cycle for that scope at the end of the headers.
        """
        return self.scope is not (self.cycle.scope if self.cycle else None)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        if not self.transport.is_closing():
            log.info("Refused a client. %s", message)
            self._hang_up(status, message)

    def _hang_up(self, status: HTTPStatus, message: str) -> None:
        """Sends an error and closes the connection. The error is plain text, since the dialect may not be known yet."""
        if not self.transport.is_closing():
            headers = f"content-type: text/plain\r\ncontent-length: {len(message)}\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status] + (headers + message).encode())
            self.transport.close()


def queued_in_kernel(descriptor: int) -> int:
    """The bytes in a socket's send queue that the peer has not yet taken.

    A slow reader's progress shows here first: the transport's own buffer shrinks only once a megabyte or so has been
    read.
    """
    with contextlib.suppress(OSError, ValueError):  # the socket has just been closed
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


async def sweep(connections: Iterable[object]) -> NoReturn:
    """Checks every connection's timeout, once every `SWEEP_S`."""
    while True:
        await asyncio.sleep(SWEEP_S)
        now_s = time.monotonic()
        for connection in list(connections):
            assert isinstance(connection, Connection)
            connection.check(now_s)
