"""The format of every process's log lines: text for people, or JSON for collectors."""

import functools
import logging
import sys
import time
from datetime import UTC, datetime
from typing import Literal, TypeAlias

import msgspec

from ..protocol.log_stream import never_blocking

LogFormat: TypeAlias = Literal["text", "json"]
LogLevel: TypeAlias = Literal["debug", "info", "warning"]


class LogStyle(msgspec.Struct, frozen=True):
    format: LogFormat = "text"
    level: LogLevel = "info"


def log_as(process: str, style: LogStyle) -> None:
    """Sends Tokenyard's log, and other libraries' warnings, to standard error under the name `process`.

    From then on no write to standard error waits for its reader, whoever makes it.
    """
    sys.stderr = never_blocking(sys.stderr)
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(process) if style.format == "json" else _Text(process))
    logging.basicConfig(handlers=[handler], force=True)
    # No format uses the caller, thread or process of a record, and a line is logged for every request.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.captureWarnings(True)
    logging.getLogger("tokenyard").setLevel(style.level.upper())


@functools.lru_cache(maxsize=1)
def _clock_time(epoch_s: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(epoch_s))


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def formatMessage(self, record: logging.LogRecord) -> str:
        request = f" [{request_id}]" if (request_id := getattr(record, "request_id", None)) else ""
        return f"{_clock_time(int(record.created))} {record.levelname} {self._process}{request}: {record.message}"


class _Line(msgspec.Struct, omit_defaults=True):
    time: datetime
    level: str
    process: str
    message: str
    request_id: str | None = None
    traceback: str | None = None


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = _Line(
            datetime.fromtimestamp(record.created, UTC),
            record.levelname.lower(),
            self._process,
            record.getMessage().encode(errors="backslashreplace").decode(),
            getattr(record, "request_id", None) or None,
            self.formatException(record.exc_info) if record.exc_info else None,
        )
        encoded = msgspec.json.encode(line)
        if isinstance(record.msg, msgspec.Struct):  # its fields join the line's own
            encoded = b"%b,%b" % (encoded[:-1], msgspec.json.encode(record.msg)[1:])
        return encoded.decode()
