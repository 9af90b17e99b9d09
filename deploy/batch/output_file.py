"""Writes a batch's results, so that the file alone says what is done, wherever the process was killed.

Each result is appended as one line when it arrives. A request is done once its line is whole, and the next run cuts off
a last line that is not.
"""

import codecs
import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
from msgspec import Struct

from ...protocol.errors import SetupError
from .input_file import RESULT_ID_PREFIX, InputFile

_LINE_START = b'{"id":"' + RESULT_ID_PREFIX.encode()


class Response(Struct, frozen=True):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Result(Struct, frozen=True):
    """One line of the file."""

    id: str
    custom_id: str
    response: Response
    error: dict[str, Any] | None


class Span(NamedTuple):
    """Where a result is in the file, in bytes."""

    start: int
    length: int


class OutputFile:
    """The results of one input. It is locked until `close`, and every failure is a `SetupError`."""

    def __init__(self, path: Path, source: InputFile, retry_failed: bool = False) -> None:
        """Opens the file and reads what it has. With `retry_failed`, the results that are errors are removed."""
        self.path = path
        self.done: dict[str, Span] = {}  # by `custom_id`, in the file's order
        self.failed: set[str] = set()  # those among them that are errors
        self._source = source
        with self._writing(), contextlib.ExitStack() as on_failure:
            if path.exists() and not path.is_file():
                raise SetupError(f"{path} is not a regular file, which the output must be for a run to carry on.")
            if path.exists() and path.samefile(source.path):
                raise SetupError(f"{path} is the input. Give the results another file.")
            self._file = self._open_locked(path)
            on_failure.callback(self.close)
            self._load(retry_failed)
            if retry_failed and self.failed:
                self._rewrite([custom_id for custom_id in self.done if custom_id not in self.failed])
                self.failed.clear()
            on_failure.pop_all()

    def append(self, result: Result) -> None:
        line = msgspec.json.encode(result) + b"\n"
        with self._writing():
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
        self._note(result, Span(start, len(line)))

    def sync(self) -> None:
        """Makes the results so far outlast a loss of power. It may be called on another thread than `append`."""
        with self._writing():
            os.fsync(self._file.fileno())

    def sort(self) -> None:
        """Puts the results of a finished batch in the input's order, which briefly takes twice the file's space."""
        if list(self.done) != list(self._source.entries):
            with self._writing():
                self._rewrite(self._source.entries)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it flushes again what a failed `append` has reported
            self._file.close()

    def _load(self, retry_failed: bool) -> None:
        """Reads the results, and mends the last line. A file that holds anything else is refused, and left as it is."""
        self._file.seek(0)
        end, line = 0, b"\n"
        for number, line in enumerate(self._file, 1):
            span = Span(end, len(line))
            end += len(line)
            if not _text_of(line):
                continue
            try:
                result = msgspec.json.decode(_text_of(line), type=Result)
            except (ValueError, RecursionError):
                if _is_torn(line):
                    self._file.truncate(span.start)
                    return
                raise self._foreign(number, "is not a result that this command wrote") from None
            self._check(number, result, retry_failed)
            self._note(result, span)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")
            self._file.flush()

    def _check(self, number: int, result: Result, retry_failed: bool) -> None:
        """Refuses a result that does not answer a request of the input as it is now."""
        custom_id, source = result.custom_id, self._source.path
        if not result.id.startswith(RESULT_ID_PREFIX):
            raise self._foreign(number, "is a result of another program or release")
        if custom_id in self.done:
            raise SetupError(f"Line {number} of {self.path} is a second result for {custom_id!r}. Remove one.")
        if retry_failed and result.error is not None:
            return  # it is about to be removed, and its request may have been mended or dropped
        if (entry := self._source.entries.get(custom_id)) is None:
            raise self._foreign(number, f"answers the custom_id {custom_id!r}, which is not in {source}")
        if result.id != entry.result_id:
            problem = f"answers another request than {custom_id!r} is on line {entry.line} of {source}"
            if result.error is not None:
                raise SetupError(f"Line {number} of {self.path} {problem}. If you have mended it, add --retry-failed.")
            raise self._foreign(number, problem)

    def _note(self, result: Result, span: Span) -> None:
        self.done[result.custom_id] = span
        if result.error is not None:
            self.failed.add(result.custom_id)

    def _rewrite(self, custom_ids: Iterable[str]) -> None:
        """Replaces the file, in one step, by one that has these results in this order."""
        target = self.path.resolve()
        temporary = target.with_name(f".{target.name}.new")
        temporary.unlink(missing_ok=True)  # left by a run that was killed here
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(temporary.unlink, missing_ok=True)
            new, spans = on_failure.enter_context(self._open_locked(temporary)), {}
            shutil.copymode(target, temporary)
            for custom_id in custom_ids:
                start, length = self.done[custom_id]
                line = _text_of(os.pread(self._file.fileno(), length, start)) + b"\n"
                spans[custom_id] = Span(new.tell(), new.write(line))
            new.flush()
            os.fsync(new.fileno())
            temporary.replace(target)
            on_failure.pop_all()
        self.close()
        self._file, self.done = new, spans

    def _open_locked(self, path: Path) -> BinaryIO:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(path.open("a+b"))
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or the other run has just replaced it
                    on_failure.pop_all()
                    return file
        raise SetupError(f"Another run-batch is writing {self.path}. Wait for it, or stop it.")

    def _foreign(self, number: int, problem: str) -> SetupError:
        return SetupError(
            f"{self.path} is not the output of {self._source.path}: its line {number} {problem}. "
            "Name another output, or delete this one to start again."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"Cannot write {self.path}: {error.strerror}.") from error


def _text_of(line: bytes) -> bytes:
    """A line less its end, and less the byte-order mark that an editor may have added."""
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _is_torn(line: bytes) -> bool:
    """Whether a line is the file's last, and the start of a result. After a loss of power, zeros may follow that."""
    written = _text_of(line).partition(b"\0")[0]
    return not line.endswith(b"\n") and _LINE_START.startswith(written[: len(_LINE_START)])
