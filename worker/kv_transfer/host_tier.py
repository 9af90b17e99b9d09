"""Keeps blocks in the host's memory."""

import threading
from collections import OrderedDict
from itertools import takewhile

import numpy as np

from ...protocol.blocks import BlockHash
from .tier import TierStore


class HostTier(TierStore):
    """One array with a row for each block. A row takes no memory until it is first written."""

    name = "host"

    def __init__(self, capacity: int, block_bytes: int) -> None:
        super().__init__(capacity, block_bytes)
        self._rows = np.empty((capacity, block_bytes), np.uint8)
        self._row_of: OrderedDict[BlockHash, int] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def read(self, hashes: list[BlockHash]) -> memoryview:
        with self._lock:
            rows = [self._row_of[each] for each in takewhile(self._row_of.__contains__, hashes)]
            return self._rows.take(rows, axis=0).reshape(-1).data

    def write(self, hashes: list[BlockHash], contents: memoryview) -> None:
        blocks = np.frombuffer(contents, np.uint8).reshape(-1, self.block_bytes)
        for block_hash, block in zip(hashes, blocks, strict=True):
            with self._lock:
                if block_hash not in self._row_of:
                    self._row_of[block_hash] = row = self._empty_row()
                    self._rows[row] = block
                    self._record([block_hash], held=True)

    def touch(self, prefix: list[BlockHash]) -> None:
        with self._lock:
            for block_hash in filter(self._row_of.__contains__, reversed(prefix)):
                self._row_of.move_to_end(block_hash)

    def refresh(self) -> None:
        """Does nothing, since no other process shares this memory."""

    def _empty_row(self) -> int:
        if len(self._row_of) < self.capacity:
            return len(self._row_of)
        evicted, row = self._row_of.popitem(last=False)
        self._record([evicted], held=False)
        return row
