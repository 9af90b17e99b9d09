"""Keeps blocks in the host's memory."""

import threading
from collections import OrderedDict
from itertools import takewhile

import numpy as np
import numpy.typing as npt

from ...protocol.blocks import BlockHash
from ..kv_cache.wire_sizes import WireSizes
from .tier import TierStore


class HostTier(TierStore):
    """An array for each block, so that the cache groups share the tier in whatever proportion they are saved."""

    name = "host"

    def __init__(self, capacity_bytes: int, sizes: WireSizes) -> None:
        super().__init__(capacity_bytes, sizes)
        self._blocks: OrderedDict[BlockHash, npt.NDArray[np.uint8]] = OrderedDict()  # least recently used first
        self._free_bytes = capacity_bytes
        self._lock = threading.Lock()

    def read(self, hashes: list[BlockHash]) -> memoryview:
        with self._lock:
            blocks = [self._blocks[each] for each in takewhile(self._blocks.__contains__, hashes)]
            return np.concatenate(blocks).data if blocks else memoryview(b"")

    def write(self, hashes: list[BlockHash], contents: memoryview) -> None:
        for key, block in self.sizes.split(hashes, contents):
            with self._lock:
                if key not in self._blocks:
                    self._blocks[key] = array = self._empty_array(len(block))
                    array[:] = np.frombuffer(block, np.uint8)
                    self._record([key], held=True)

    def touch(self, prefix: list[BlockHash]) -> None:
        with self._lock:
            for key in filter(self._blocks.__contains__, reversed(prefix)):
                self._blocks.move_to_end(key)

    def evict(self, hashes: list[BlockHash]) -> None:
        with self._lock:
            for key in filter(self._blocks.__contains__, hashes):
                self._free_bytes += len(self._blocks.pop(key))
            self._record(hashes, held=False)

    def refresh(self) -> None:
        """Does nothing, since no other process shares this memory."""

    def _empty_array(self, size: int) -> npt.NDArray[np.uint8]:
        """An evicted block's array is reused if it has the size, since new memory costs page faults."""
        while self._free_bytes < size:
            key, array = self._blocks.popitem(last=False)
            self._record([key], held=False)
            if len(array) == size:
                return array
            self._free_bytes += len(array)
        self._free_bytes -= size
        return np.empty(size, np.uint8)
