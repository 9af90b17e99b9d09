"""The SHA-256 of large files, cached on disk so that a worker that restarts need not compute it again."""

import hashlib
import os
import time
from pathlib import Path
from typing import Literal

import msgspec

from .cache_files import locked_cache_file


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
    with path.open("rb") as file, locked_cache_file("digests", bytes(path.resolve()), f"The digest of {path}") as cache:
        stamp = Stamp.of(os.fstat(file.fileno()))
        if (entry := cache.read(_Entry)) and entry.stamp == stamp:
            return entry.sha256
        stamp.wait_for_next_tick()
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        cache.write(_Entry(1, stamp, digest))  # had the file changed meanwhile, it could never have this stamp again
        return digest
