"""Copies KV out of an engine's pool and into it, from threads other than the engine's and while its steps run."""

import threading
import time

import numpy as np

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId
from ..kv_cache.manager import BlockIds
from .scheduler import Scheduler
from .step import Runner

LEASE_S = 30.0
"""A read pins its blocks for at most this long, so one that hangs holds no memory."""

_STEP_POLL_S = 0.002


class BlockCopier:
    """Pins blocks under the scheduler's `lock`, and copies them without it. Every method may block."""

    def __init__(self, scheduler: Scheduler, lock: threading.Lock, runner: Runner, block_bytes: int) -> None:
        self._kv_cache, self._transfers = scheduler.kv_cache, scheduler.transfers
        self._lock = lock
        self._runner = runner
        self._block_bytes = block_bytes
        self._writing = threading.Lock()  # so that no sequence computes blocks that are still being written

    def read(self, hashes: list[BlockHash]) -> memoryview:
        """The KV of the leading blocks of `hashes`, as far as they are in the pool and written."""
        kv_cache = self._kv_cache
        with self._lock:
            if not (block_ids := kv_cache.written_blocks(hashes))[0]:
                return memoryview(b"")
            lease = kv_cache.pin(block_ids, time.monotonic() + LEASE_S)
        try:
            contents = np.empty(len(block_ids[0]) * self._block_bytes, np.uint8).data
            self._runner.read_blocks(block_ids, contents)
        finally:
            with self._lock:
                was_pinned_throughout = self._transfers.unpin(lease)
        return contents if was_pinned_throughout else memoryview(b"")

    def write(self, attempt: AttemptId, hashes: list[BlockHash], contents: memoryview, from_peer: bool = True) -> int:
        """Stores what a `read` of `hashes` gave, if the attempt still waits for it. Returns the number of blocks."""
        if not (hashes := self._covered(hashes, contents)):
            return 0
        transfers = self._transfers
        with self._writing:
            with self._lock:
                if not (block_ids := transfers.destination(attempt, hashes)):
                    return 0
                lease = self._kv_cache.pin(block_ids)
            try:
                self._runner.write_blocks(block_ids, contents)
                with self._lock:  # the sequence may have been cancelled meanwhile, or preempted and given other blocks
                    if transfers.destination(attempt, hashes) != block_ids:
                        return 0
                    transfers.receive(attempt, hashes, from_peer)
                return len(hashes)
            finally:
                with self._lock:
                    transfers.unpin(lease)

    def missing(self, prefix: list[BlockHash]) -> list[BlockHash]:
        """The part of a prefix that follows what the pool has of it."""
        with self._lock:
            return prefix[self._kv_cache.longest_hit(prefix) :]

    def write_early(self, hashes: list[BlockHash], contents: memoryview) -> int:
        """Like `write`, for a request that has yet to come. The blocks are only cached, so nothing is held for it."""
        if not (hashes := self._covered(hashes, contents)):
            return 0
        with self._lock:
            if not (block_ids := self._transfers.allocate_early(hashes)):
                return 0
        written: list[BlockHash] = []
        try:
            if self._wait_until_untouched(block_ids):
                self._runner.write_blocks(block_ids, contents)
                written = hashes
        finally:
            with self._lock:
                count = self._transfers.receive_early(block_ids, written)
        return count

    def end_fetch(self, attempt: AttemptId) -> None:
        """Lets the attempt compute what it still lacks, once any write that is under way has ended."""
        with self._writing, self._lock:
            self._transfers.end_fetch(attempt)

    def _covered(self, hashes: list[BlockHash], contents: memoryview) -> list[BlockHash]:
        """The leading hashes that `contents` has blocks for, or none if its length makes no sense."""
        count, rest = divmod(len(contents), self._block_bytes)
        return [] if rest or count > len(hashes) else hashes[:count]

    def _wait_until_untouched(self, block_ids: BlockIds) -> bool:
        deadline_s = time.monotonic() + LEASE_S
        while True:
            with self._lock:
                if not self._kv_cache.is_touched(block_ids):
                    return True
            if time.monotonic() >= deadline_s:
                return False
            time.sleep(_STEP_POLL_S)
