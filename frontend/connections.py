"""HTTP connections that wait for their client only so long.

One sweep looks at them all, so that no request and no write pays for a timer.
"""

import asyncio
import contextlib
import fcntl
import logging
import sys
import termios
import time
from collections.abc import Iterable
from http import HTTPStatus
from typing import NamedTuple, NoReturn

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 * 2**10

KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep an idle connection, so that none sends a request on one that is closing."""

HEAD_S = 60
BODY_S = 300
UNREAD_S = 60
SWEEP_S = 1.0


class Wait(NamedTuple):
    """What a client has yet to do. Its time runs for as long as this stays the same."""

    limit_s: float
    missing: str | None = None  # the part of a request
    unread_bytes: int = 0


class Connection(HttpToolsProtocol):
    _wait: Wait | None = None
    _since_s = 0.0
    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        scope = self.scope
        super().data_received(data)
        if self.scope is not scope:  # another request has begun
            self._wait, self._head_bytes = None, 0
        if self._in_head():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
                self._refuse(status, f"The headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")

    def check(self, now_s: float) -> None:
        """Hangs up if the client is overdue. That cancels its request, as if it had left."""
        if (wait := self._awaited()) != self._wait:
            self._wait, self._since_s = wait, now_s
        elif wait is not None and now_s - self._since_s >= wait.limit_s:
            if wait.missing:
                self._refuse(HTTPStatus.REQUEST_TIMEOUT, f"The {wait.missing} did not arrive in {wait.limit_s:g} s.")
                return
            if wait.unread_bytes:
                log.info("Cut off a client that had read nothing for %g s.", wait.limit_s)
            self.transport.abort()

    def _awaited(self) -> Wait | None:
        """None while it is the server's turn."""
        if unread_bytes := self.transport.get_write_buffer_size():
            unread_bytes += queued_in_kernel(self.transport.get_extra_info("socket").fileno())
            return Wait(UNREAD_S, unread_bytes=unread_bytes)
        if self.cycle is None or self.cycle.response_complete:
            return Wait(HEAD_S, "headers") if self._in_head() else Wait(KEEP_ALIVE_S)
        return Wait(BODY_S, "body") if self.cycle.more_body and not self.pipeline else None

    def _in_head(self) -> bool:
        """Uvicorn makes a scope at a request's first byte, and a cycle for it at the end of the headers."""
        return self.scope is not (self.cycle.scope if self.cycle else None)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """In plain text, like uvicorn's answer to what is not HTTP: the dialect may not be known yet."""
        if not self.transport.is_closing():
            log.info("Refused a client. %s", message)
            headers = f"content-type: text/plain\r\ncontent-length: {len(message)}\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status] + (headers + message).encode())
            self.transport.close()


def queued_in_kernel(descriptor: int) -> int:
    """A slow reader shows here first: the transport's own buffer moves only once a megabyte or so has been read."""
    with contextlib.suppress(OSError, ValueError):  # it has just been closed
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


async def sweep(connections: Iterable[object]) -> NoReturn:
    while True:
        await asyncio.sleep(SWEEP_S)
        now_s = time.monotonic()
        for connection in list(connections):
            assert isinstance(connection, Connection)
            connection.check(now_s)
