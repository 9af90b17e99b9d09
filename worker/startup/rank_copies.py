"""Copies the KV of a tensor-parallel worker. Each rank moves its own heads, to or from memory that all of them map.

No collective is used, so a copy waits for no step, and one that fails leaves the ranks in step.
"""

import contextlib
import mmap
import os
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from ..engine.failure import describe
from ..engine.step import Runner
from ..kv_cache.allocation import BlockIds


class _Copy(msgspec.Struct, frozen=True):
    """A call of `Runner.read_blocks` or `Runner.write_blocks`, on the first `size` bytes of the shared file."""

    writes: bool
    block_ids: BlockIds
    path: str
    size: int


class RankCopies:
    """Rank 0's side. Any thread may call it, and copies take turns."""

    def __init__(self, runner: Runner, followers: list[Connection]) -> None:
        self._runner = runner
        self._followers = followers
        self._lock = threading.Lock()
        self._descriptor = os.memfd_create("kv")  # it has no name, so only this user can open it
        self._path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self._shared = memoryview(b"")

    def read(self, block_ids: BlockIds, out: memoryview) -> None:
        with self._lock:
            shared = self._room_for(len(out))
            self._on_every_rank(_Copy(False, block_ids, self._path, len(shared)))
            out[:] = shared

    def write(self, block_ids: BlockIds, contents: memoryview) -> None:
        with self._lock:
            self._room_for(len(contents))[:] = contents
            self._on_every_rank(_Copy(True, block_ids, self._path, len(contents)))

    def _room_for(self, size: int) -> memoryview:
        if size > len(self._shared):
            os.ftruncate(self._descriptor, size)
            self._shared = _map(self._path)
        return self._shared[:size]

    def _on_every_rank(self, copy: _Copy) -> None:
        """Returns or raises only when every rank has ended its part."""
        for follower in self._followers:
            follower.send_bytes(msgspec.msgpack.encode(copy))
        try:
            _run(copy, self._runner, self._shared)
        finally:
            errors = [follower.recv_bytes() for follower in self._followers]
        if any(errors):
            raise RuntimeError(f"Another rank's copy has failed: {max(errors).decode()}")


def serve_copies(runner: Runner, leader: Connection) -> None:
    """Another rank's side: makes its part of each copy, and replies with its error or nothing, until rank 0 exits."""
    shared = memoryview(b"")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            copy, failure = msgspec.msgpack.decode(leader.recv_bytes(), type=_Copy), ""
            try:
                if copy.size > len(shared):
                    shared = _map(copy.path)
                _run(copy, runner, shared)
            except Exception as error:
                failure = describe(error)
            leader.send_bytes(failure.encode())


def _run(copy: _Copy, runner: Runner, shared: memoryview) -> None:
    (runner.write_blocks if copy.writes else runner.read_blocks)(copy.block_ids, shared[: copy.size])


def _map(path: str) -> memoryview:
    with Path(path).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0))
