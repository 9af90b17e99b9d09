"""Copies KV out of an engine's pool and into it, from threads other than the engine's and while its steps run."""

import threading
import time

import numpy as np

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId
from .scheduler import Scheduler
from .step import Runner

LEASE_S = 30.0
"""A read pins its blocks for at most this long, so one that hangs holds no memory."""


class BlockCopier:
    """Pins blocks under the scheduler's `lock`, and copies them without it. Every method may block."""

    def __init__(self, scheduler: Scheduler, lock: threading.Lock, runner: Runner, block_bytes: int) -> None:
        self._scheduler = scheduler
        self._lock = lock
        self._runner = runner
        self._block_bytes = block_bytes
        self._writing = threading.Lock()  # so that no sequence computes blocks that are still being written

    def read(self, hashes: list[BlockHash]) -> memoryview:
        """The KV of the leading blocks of `hashes`, as far as they are in the pool and written."""
        kv_cache = self._scheduler.kv_cache
        with self._lock:
            if not (block_ids := kv_cache.written_blocks(hashes))[0]:
                return memoryview(b"")
            lease = kv_cache.pin(block_ids, time.monotonic() + LEASE_S)
        try:
            contents = np.empty(len(block_ids[0]) * self._block_bytes, np.uint8).data
            self._runner.read_blocks(block_ids, contents)
        finally:
            with self._lock:
                was_pinned_throughout = self._scheduler.unpin(lease)
        return contents if was_pinned_throughout else memoryview(b"")

    def write(self, attempt: AttemptId, hashes: list[BlockHash], contents: memoryview, from_peer: bool = True) -> int:
        """Stores what a `read` of `hashes` gave, if the attempt still waits for it. Returns the number of blocks."""
        count, rest = divmod(len(contents), self._block_bytes)
        if rest or not 0 < count <= len(hashes):
            return 0
        hashes, scheduler = hashes[:count], self._scheduler
        with self._writing:
            with self._lock:
                if not (block_ids := scheduler.destination(attempt, hashes)):
                    return 0
                lease = scheduler.kv_cache.pin(block_ids)
            try:
                self._runner.write_blocks(block_ids, contents)
                with self._lock:  # the sequence may have been cancelled meanwhile, or preempted and given other blocks
                    if scheduler.destination(attempt, hashes) != block_ids:
                        return 0
                    scheduler.receive(attempt, hashes, from_peer)
                return count
            finally:
                with self._lock:
                    scheduler.unpin(lease)

    def end_fetch(self, attempt: AttemptId) -> None:
        """Lets the attempt compute what it still lacks, once any write that is under way has ended."""
        with self._writing, self._lock:
            self._scheduler.end_fetch(attempt)
