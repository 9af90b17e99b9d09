"""Copies KV out of an engine's pool and into it, from threads other than the engine's and while its steps run."""

import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import dropwhile

import numpy as np

from ...protocol.blocks import BlockHash, BlockKey
from ...protocol.generation import AttemptId
from ..kv_cache.allocation import BlockIds
from ..kv_cache.prefixes import Holds
from ..kv_cache.wire_sizes import WireSizes, runs
from .scheduler import Scheduler
from .step import Runner

LEASE_S = 30.0
"""A read pins its blocks for at most this long, so one that hangs holds no memory."""

_STEP_POLL_S = 0.002


class BlockCopier:
    """Pins blocks under the scheduler's `lock`, and copies them without it. Every method may block."""

    def __init__(self, scheduler: Scheduler, lock: threading.Lock, runner: Runner, sizes: WireSizes) -> None:
        self._kv_cache, self._transfers = scheduler.kv_cache, scheduler.transfers
        self._lock = lock
        self._runner = runner
        self._sizes = sizes
        self._writing = threading.Lock()  # so that no sequence computes blocks that are still being written

    def read(self, keys: list[BlockKey]) -> memoryview:
        """The KV of the leading blocks of `keys`, as far as they are in the pool and written."""
        parts = []
        for run in runs(keys):
            parts.append(self._read_run(run))
            if len(parts[-1]) < len(run) * self._sizes.of(run[0]):
                break
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def write(self, attempt: AttemptId, keys: list[BlockKey], contents: memoryview, from_peer: bool = True) -> int:
        """Stores what a `read` of `keys` gave, if the attempt still waits for it. Returns the number of blocks."""
        return self._write_runs(partial(self._write_run, attempt, from_peer), keys, contents)

    def write_early(self, keys: list[BlockKey], contents: memoryview) -> int:
        """Like `write`, for a request that has yet to come. The blocks are only cached, so nothing is held for it."""
        return self._write_runs(self._write_run_early, keys, contents)

    def end_fetch(self, attempt: AttemptId, retry_blocks: int = 0) -> None:
        """Calls `Transfers.end_fetch`, once any write that is under way has ended."""
        with self._writing, self._lock:
            self._transfers.end_fetch(attempt, retry_blocks)

    def missing_ends(self, keys: list[BlockKey]) -> list[BlockKey]:
        """In each group, the keys that follow the leading ones that the pool has."""
        with self._lock:
            return [key for run in runs(keys) for key in dropwhile(self._kv_cache.holds, run)]

    def missing_keys(self, prefix: list[BlockHash]) -> list[BlockKey]:
        """Every block of a prefix, in any group, that the pool does not have."""
        keys = self._kv_cache.prefixes.all_keys(prefix)
        with self._lock:
            return [key for key in keys if not self._kv_cache.holds(key)]

    def are_written(self, keys: list[BlockKey]) -> list[bool]:
        with self._lock:
            return self._kv_cache.are_written(keys)

    def longest_hit(self, prefix: list[BlockHash], elsewhere: Holds) -> int:
        with self._lock:
            return self._kv_cache.longest_hit(prefix, elsewhere)

    def _read_run(self, keys: list[BlockKey]) -> memoryview:
        kv_cache = self._kv_cache
        with self._lock:
            if not (count := sum(map(len, block_ids := kv_cache.written_blocks(keys)))):
                return memoryview(b"")
            lease = kv_cache.pin(block_ids, time.monotonic() + LEASE_S)
        try:
            contents = np.empty(count * self._sizes.of(keys[0]), np.uint8).data
            self._runner.read_blocks(block_ids, contents)
        finally:
            with self._lock:
                was_pinned_throughout = self._transfers.unpin(lease)
        return contents if was_pinned_throughout else memoryview(b"")

    def _write_runs(
        self, write_run: Callable[[list[BlockKey], memoryview], int], keys: list[BlockKey], contents: memoryview
    ) -> int:
        """Writes the leading blocks that `contents` has, a group at a time, or none if its length makes no sense."""
        keys, total = self._sizes.leading(keys, len(contents)), 0
        if self._sizes.total(keys) != len(contents):
            return 0
        for run in runs(keys):
            size = len(run) * self._sizes.of(run[0])
            if not write_run(run, contents[:size]):
                break
            total, contents = total + len(run), contents[size:]
        return total

    def _write_run(self, attempt: AttemptId, from_peer: bool, keys: list[BlockKey], contents: memoryview) -> int:
        transfers = self._transfers
        with self._writing:
            with self._lock:
                if not (block_ids := transfers.destination(attempt, keys)):
                    return 0
                lease = self._kv_cache.pin(block_ids)
            try:
                self._runner.write_blocks(block_ids, contents)
                with self._lock:  # the sequence may have been cancelled meanwhile, or preempted and given other blocks
                    if transfers.destination(attempt, keys) != block_ids:
                        return 0
                    transfers.receive(attempt, keys, from_peer)
                return len(keys)
            finally:
                with self._lock:
                    transfers.unpin(lease)

    def _write_run_early(self, keys: list[BlockKey], contents: memoryview) -> int:
        with self._lock:
            if not (block_ids := self._transfers.allocate_early(keys)):
                return 0
        written: list[BlockKey] = []
        try:
            if self._wait_until_untouched(block_ids):
                self._runner.write_blocks(block_ids, contents)
                written = keys
        finally:
            with self._lock:
                count = self._transfers.receive_early(block_ids, written)
        return count

    def _wait_until_untouched(self, block_ids: BlockIds) -> bool:
        deadline_s = time.monotonic() + LEASE_S
        while True:
            with self._lock:
                if not self._kv_cache.is_touched(block_ids):
                    return True
            if time.monotonic() >= deadline_s:
                return False
            time.sleep(_STEP_POLL_S)
