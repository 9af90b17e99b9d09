"""Saves prefixes to a tier, on a thread of its own."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

from ...protocol.blocks import BlockHash
from ...protocol.rate_limited_log import RateLimitedLog
from .tier import TierStore

REFRESH_S = 1.0
"""How often a tier may look for what other workers have saved."""

MAX_QUEUED = 1024
_CLOSE_WAIT_S = 5.0


class Saver:
    """Queues only hashes, and pins only the chunk that it is copying, so a slow tier holds no memory of the pool's.

    A block that leaves the pool before its turn is not saved.
    """

    def __init__(
        self, tier: TierStore, sources: Sequence[Callable[[list[BlockHash]], memoryview]], chunk_bytes: int
    ) -> None:
        """Each chunk is read from the first of the `sources` that has its first block."""
        self._tier = tier
        self._sources = sources
        self._chunk_bytes = chunk_bytes
        self._queue: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._warnings = RateLimitedLog()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=f"kv {tier.name} saves", daemon=True)
        self._thread.start()

    def save(self, prefix: list[BlockHash]) -> None:
        if self._queue.qsize() < MAX_QUEUED:
            self._queue.put(partial(self._save, prefix))
        else:
            self._warnings.warn("The %s tier cannot keep up, so some blocks are not saved.", self._tier.name)

    def evict(self, hashes: list[BlockHash]) -> None:
        """Takes blocks out of the tier after the saves that are queued already, however many those are."""
        self._queue.put(partial(self._tier.evict, hashes))

    def close(self) -> None:
        self._closed = True
        self._queue.put(lambda: None)
        self._thread.join(_CLOSE_WAIT_S)

    def _run(self) -> None:
        while not self._closed:
            try:
                with contextlib.suppress(queue.Empty):
                    self._queue.get(timeout=REFRESH_S)()
                self._tier.refresh()
            except Exception as error:
                self._warnings.warn("Some blocks are not saved to the %s tier: %r.", self._tier.name, error)

    def _save(self, prefix: list[BlockHash]) -> None:
        tier = self._tier
        prefix = tier.sizes.leading(prefix, tier.capacity_bytes)
        tier.touch(prefix)  # so that saving its end does not evict its start
        if not (missing := [each for each in prefix if each not in tier]):
            return
        for chunk in tier.sizes.chunks(missing, self._chunk_bytes):
            if not self._save_chunk(chunk):
                break
        tier.touch(prefix)

    def _save_chunk(self, hashes: list[BlockHash]) -> bool:
        """Copies these blocks to the tier. Returns False if one is in no source, or if the saver has been closed."""
        while hashes:
            if self._closed or not (contents := next(filter(None, (read(hashes) for read in self._sources)), None)):
                return False
            self._tier.write(saved := self._tier.sizes.leading(hashes, len(contents)), contents)
            hashes = hashes[len(saved) :]
        return True
