"""The folder that a machine's workers share for their disk tiers: who may read it, and how large it may grow."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

VERSION = 1
"""The format of the folder and of its files. It is part of the folder's name, so versions never meet."""

LOCK_WAIT_S = 10.0
"""How long a save waits for another process's. One that is frozen costs the others only their saves."""

KEPT_SHARE = 0.9
"""Eviction lists every file, so it goes down to this share of the limit, and need not run again soon."""

_PAGE_BYTES = 4096


class Usage(msgspec.Struct, frozen=True):
    """The record in the file `usage`. It is written before the blocks are, so a kill can only make it too high."""

    bytes: int
    saves: int  # a change tells the other workers to look again


def space_for(file_bytes: int) -> int:
    """What a file takes on a disk."""
    return -(-file_bytes // _PAGE_BYTES) * _PAGE_BYTES


class DiskFolder:
    """Holds a subfolder of block files for each key. Files are evicted in the order of their modification times."""

    def __init__(self, parent: Path, limit_bytes: int) -> None:
        self.path = parent / f"tokenyard-kv-{VERSION}"
        self.limit_bytes = limit_bytes

    def make_private(self) -> None:
        """Creates the folder if need be, and closes it to other users. Raises `OSError` if it is not this user's."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.path.chmod(0o700)

    def stamp(self) -> Usage | None:
        """Changes whenever a worker saves. None if the record is missing or damaged."""
        try:
            return msgspec.json.decode((self.path / "usage").read_bytes(), type=Usage)
        except (OSError, ValueError):
            return None

    @contextlib.contextmanager
    def room_for(self, more_bytes: int) -> Iterator[list[Path]]:
        """Locks the folder, and makes room for files that are then written. Yields the files that it has evicted."""
        self.make_private()
        with open(self.path / "usage", "r+b", buffering=0, opener=open_private) as record:
            _lock(record.fileno())
            usage, evicted = self.stamp(), list[Path]()
            if usage is None or not 0 <= usage.bytes <= self.limit_bytes - more_bytes:
                used_bytes, evicted = self._evict(down_to_bytes=int(KEPT_SHARE * self.limit_bytes) - more_bytes)
                usage = Usage(used_bytes, usage.saves if usage else 0)
            record.write(msgspec.json.encode(Usage(usage.bytes + more_bytes, usage.saves + 1)))
            record.truncate()
            yield evicted

    def _evict(self, down_to_bytes: int) -> tuple[int, list[Path]]:
        """Counts the files afresh, and removes the oldest. Returns the space that the rest take, and those removed."""
        files = []
        for path in self.path.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):  # a reader has found it damaged
                status = path.lstat()
                files.append((status.st_mtime_ns, space_for(status.st_size), str(path)))
        used_bytes, evicted = sum(size for _, size, _ in files), []
        for _, size, name in sorted(files):
            if used_bytes <= down_to_bytes:
                break
            evicted.append(path := Path(name))
            path.unlink(missing_ok=True)
            used_bytes -= size
        return used_bytes, evicted


def open_private(path: str, flags: int) -> int:
    """An `opener` that creates a file for its owner alone."""
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _lock(descriptor: int) -> None:
    """Takes a lock that ends with the descriptor, or with the process."""
    deadline_s = time.monotonic() + LOCK_WAIT_S
    while time.monotonic() < deadline_s:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.005)
    raise TimeoutError(f"another process has held its lock for {LOCK_WAIT_S:g} s")
