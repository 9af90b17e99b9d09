"""Small files under `~/.cache/tokenyard` that spare a worker's later starts some work. Losing one costs only time."""

import contextlib
import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

log = logging.getLogger(__name__)

Entry = TypeVar("Entry")

UNUSED_LIFE_S = 90 * 24 * 3600
"""An entry that no start has used for this long is removed, when the next entry is added to its cache."""


class CacheFile:
    """One entry of a cache. If its file could not be opened, it reads as missing and drops what is written."""

    def __init__(self, file: BinaryIO | None, subject: str) -> None:
        self._file, self._subject = file, subject

    def read(self, kind: type[Entry]) -> Entry | None:
        """The cached entry, or None if the file is new, damaged or of another version."""
        try:
            return msgspec.json.decode(self._file.read(), type=kind) if self._file else None
        except (OSError, ValueError):
            return None

    def write(self, entry: object) -> None:
        try:
            if self._file:
                self._file.seek(0)
                self._file.truncate()
                self._file.write(msgspec.json.encode(entry))
        except OSError as error:
            _warn(self._subject, error)


@contextlib.contextmanager
def locked_cache_file(cache: str, key: bytes, subject: str) -> Iterator[CacheFile]:
    """Opens and locks the entry for `key`. So of several workers that start together, only the first does the work.

    `subject` says what the entry holds, for a warning.
    """
    with contextlib.ExitStack() as stack:
        file: BinaryIO | None
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokenyard", cache)
            folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(
                folder / hashlib.sha256(key).hexdigest(), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600
            )
            file = stack.enter_context(os.fdopen(descriptor, "r+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX)
            os.utime(descriptor)  # the modification time is that of the last use
            if not os.fstat(descriptor).st_size:
                _remove_unused(folder)
        except (OSError, RuntimeError) as error:  # the latter from a user with no home
            _warn(subject, error)
            file = None
        yield CacheFile(file, subject)


def _remove_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another worker may be removing it too
            if time.time() - path.lstat().st_mtime > UNUSED_LIFE_S:
                path.unlink()


def _warn(subject: str, error: Exception) -> None:
    line = "%s cannot be cached, so each start computes it: %s. Set XDG_CACHE_HOME to a writable folder."
    log.warning(line, subject, error)
