"""The SHA-256 of large files, cached on disk so that a worker that restarts need not compute it again."""

import contextlib
import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

log = logging.getLogger(__name__)


class Stamp(msgspec.Struct, frozen=True):
    """Identifies a version of a file.

    A copy can restore the size and `mtime_ns`, but only the kernel sets `ctime_ns`.
    """

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def wait_for_next_tick(self) -> None:
        """Waits out the tick of the file system's clock, within which a second write would leave the same stamp."""
        tick_s = 0.02 if self.ctime_ns % 10**9 else 2.0
        time.sleep(min(max(self.ctime_ns / 1e9 + tick_s - time.time(), 0), tick_s))


class _Entry(msgspec.Struct, frozen=True):
    """The stored form of one file's digest."""

    version: Literal[1]
    stamp: Stamp
    sha256: str


def file_digest(path: Path) -> str:
    """Hashes the file, unless this version of it has been hashed before. Raises `OSError` if it cannot be read."""
    with path.open("rb") as file, _locked_entry(path) as cache:
        stamp = Stamp.of(os.fstat(file.fileno()))
        if cache and (entry := _read(cache)) and entry.stamp == stamp:
            return entry.sha256
        stamp.wait_for_next_tick()
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        if cache:  # had the file changed meanwhile, it could never have this stamp again
            _write(cache, _Entry(1, stamp, digest), path)
        return digest


@contextlib.contextmanager
def _locked_entry(path: Path) -> Iterator[BinaryIO | None]:
    """Opens and locks the cache's file for `path`, or gives None if that fails.

    The lock means that of several workers that start together, only the first hashes the file.
    """
    with contextlib.ExitStack() as stack:
        cache: BinaryIO | None
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokenyard", "digests")
            folder.mkdir(0o700, parents=True, exist_ok=True)
            name = hashlib.sha256(bytes(path.resolve())).hexdigest()
            descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            cache = stack.enter_context(os.fdopen(descriptor, "r+b", buffering=0))
            fcntl.flock(cache, fcntl.LOCK_EX)
        except (OSError, RuntimeError) as error:  # the latter from a user with no home
            _warn(path, error)
            cache = None
        yield cache


def _read(cache: BinaryIO) -> _Entry | None:
    """The cached entry, or None if the file is new, damaged or of another version."""
    try:
        return msgspec.json.decode(cache.read(), type=_Entry)
    except (OSError, ValueError):
        return None


def _write(cache: BinaryIO, entry: _Entry, path: Path) -> None:
    try:
        cache.seek(0)
        cache.truncate()
        cache.write(msgspec.json.encode(entry))
    except OSError as error:
        _warn(path, error)


def _warn(path: Path, error: Exception) -> None:
    line = "The digest of %s cannot be cached, so each start computes it: %s. Set XDG_CACHE_HOME to a writable folder."
    log.warning(line, path, error)
