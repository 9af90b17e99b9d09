"""Writes to a pipe, a socket or a terminal without ever waiting for its reader, and counts the lines that are lost."""

import atexit
import contextlib
import io
import logging
import os
import select
import socket
import stat
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TextIO

from .shared_counters import LOST_LINES, SeriesId, SharedCounters, private_values

log = logging.getLogger(__name__)

BACKLOG_BYTES = 1 << 20
"""How much a process holds for a reader that has fallen behind. Lines beyond that are lost."""

EXIT_WAIT_S = 1.0
"""How long a process that is exiting waits for the reader to take its backlog."""


class LostLines:
    """The number of log lines that this process could not write."""

    def __init__(self) -> None:
        self._count = private_values()

    def add(self, lines: int) -> None:
        self._count[0] += lines

    def keep_in(self, counters: SharedCounters, process: str) -> None:
        """Moves the count to where a frontend's /metrics finds it. A process calls this once."""
        so_far, self._count = int(self._count[0]), counters.values(SeriesId(LOST_LINES, (process,)))
        self.add(so_far)


lost_lines = LostLines()


def never_blocking(stream: TextIO) -> TextIO:
    """Wraps a stream so that its writes never block. A regular file has no reader to wait for, and is not wrapped."""
    try:
        descriptor = stream.fileno()
        mode = os.fstat(descriptor).st_mode
    except (AttributeError, OSError, ValueError):
        return stream
    if stat.S_ISREG(mode) or isinstance(getattr(stream, "buffer", None), _Writer):
        return stream
    writer = _Writer(descriptor, _immediate_write(descriptor, mode))
    atexit.register(writer.drain, EXIT_WAIT_S)
    return io.TextIOWrapper(writer, stream.encoding, "backslashreplace", line_buffering=True)


def _immediate_write(descriptor: int, mode: int) -> Callable[[bytes], int]:
    """A function that writes what the reader has room for now.

    The descriptor itself cannot be made non-blocking, since other programs share that setting. So it is opened anew.
    """
    with contextlib.suppress(OSError):
        if not stat.S_ISSOCK(mode):
            return partial(os.write, os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY))
        duplicate = socket.socket(fileno=os.dup(descriptor))
        return lambda data: duplicate.send(data, socket.MSG_DONTWAIT)
    return lambda _: 0  # as for another user's pipe: everything goes through the backlog


class _Writer(io.RawIOBase):
    """Writes at once while the reader keeps up. Otherwise it adds to a backlog, which a thread writes out in order."""

    def __init__(self, descriptor: int, write_now: Callable[[bytes], int]) -> None:
        self.name = descriptor
        self._write_now = write_now
        self._backlog: deque[bytes] = deque()  # the first is being written
        self._backlog_bytes = 0
        self._unreported_lines = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def fileno(self) -> int:
        return self.name

    def isatty(self) -> bool:
        return os.isatty(self.name)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = bytes(data)
        with self._changed:
            try:
                if not self._backlog:
                    rest = rest[self._write_now(rest) :]
            except BlockingIOError:
                pass
            except OSError:  # the reader has gone
                self._lose(rest)
                rest = b""
            if rest:
                self._hold(rest)
        return len(data)

    def drain(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, timeout_s)

    def _hold(self, data: bytes) -> None:
        if self._backlog_bytes >= BACKLOG_BYTES:
            self._lose(data)
            return
        self._backlog.append(data)
        self._backlog_bytes += len(data)
        self._changed.notify_all()
        if self._thread is None:
            self._thread = threading.Thread(target=self._write_backlog, name="log backlog", daemon=True)
            self._thread.start()

    def _lose(self, data: bytes) -> None:
        lost_lines.add(lines := data.count(b"\n"))
        self._unreported_lines += lines

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            written = self._write_all(data := self._backlog[0])
            with self._changed:
                self._backlog_bytes -= len(self._backlog.popleft())
                if not written:
                    self._lose(data)
                lines = self._unreported_lines if written and self._backlog_bytes < BACKLOG_BYTES // 2 else 0
                self._unreported_lines -= lines
                self._changed.notify_all()
            if lines:
                log.warning("%d lines of this log were lost, because its reader did not keep up.", lines)

    def _write_all(self, data: bytes) -> bool:
        """Waits until the reader has taken it all. Returns False if the reader has gone."""
        while data:
            try:
                data = data[os.write(self.name, data) :]
            except BlockingIOError:  # another program has made the descriptor non-blocking
                select.select([], [self.name], [])
            except OSError:
                return False
        return True
