"""Counters and gauges that the processes of one launcher keep in shared memory, so that any of them can sum them all.

The memory belongs to no file system, so a full or cleaned temporary folder does not touch it. It is cut into regions,
each of which one process locks and writes. The next process to take a dead one's region adds to its counters, so no
total ever falls.

    region:  pid | bytes used | entry | entry | ...
    entry:   length of the id | number of values | the `SeriesId` as JSON, padded to 8 bytes | float64 values
"""

import fcntl
import mmap
import operator
import os
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import msgspec
import psutil

from .errors import SetupError
from .rate_limited_log import RateLimitedLog

if TYPE_CHECKING:
    Values: TypeAlias = memoryview[float]
else:
    Values = memoryview

REGION_BYTES = 16 << 20
"""Room for about 100,000 series. Only the pages that are written take memory."""

RESTARTS, LOST_LINES = "restarts", "log_lines_lost"
"""The names of the series that processes other than frontends write too. Their label is the kind of process."""

_PID, _USED = 0, 1
_HEADER_BYTES = 16
_ENTRY = struct.Struct("II")


class SeriesId(NamedTuple):
    name: str
    labels: tuple[str, ...]
    is_gauge: bool = False  # a dead process's gauges are left out of the totals


_decode_id = msgspec.json.Decoder(SeriesId).decode


def make_shared_memory(processes: int) -> int:
    """Makes the memory for this many processes, and returns a descriptor to pass to them. It must stay open."""
    descriptor = os.memfd_create("tokenyard-counters")
    os.ftruncate(descriptor, processes * REGION_BYTES)
    return descriptor


def private_values(count: int = 1) -> Values:
    """Values that start at 0 and belong to this process alone, so no scrape sees them."""
    return memoryview(bytearray(8 * count)).cast("d")


class SharedCounters:
    """One process's view of the counters in the memory of `descriptor`. Given None, it has private memory."""

    def __init__(self, descriptor: int | None = None) -> None:
        memory = memoryview(mmap.mmap(-1, REGION_BYTES) if descriptor is None else mmap.mmap(descriptor, 0))
        self._regions = [memory[start : start + REGION_BYTES] for start in range(0, len(memory), REGION_BYTES)]
        self._own = self._regions[0 if descriptor is None else _lock_region(descriptor, len(self._regions))]
        self._values = dict(_entries(self._own))
        for series, values in self._values.items():
            if series.is_gauge:
                values[:] = private_values(len(values))
        _header(self._own)[_PID] = os.getpid()
        self._warnings = RateLimitedLog()

    def values(self, series: SeriesId, count: int = 1) -> Values:
        """This process's part of a series, for it to change in place. A new series starts at 0."""
        if (values := self._values.get(series)) is None:
            values = self._values[series] = self._add(series, count)
        return values

    def totals(self) -> dict[SeriesId, list[float]]:
        """Each series' values, summed over the processes."""
        totals: dict[SeriesId, list[float]] = {}
        for region in self._regions:
            alive = psutil.pid_exists(_header(region)[_PID])
            for series, values in _entries(region):
                total = totals.setdefault(series, [0.0] * len(values))
                if alive or not series.is_gauge:
                    total[:] = map(operator.add, total, values)
        return totals

    def _add(self, series: SeriesId, count: int) -> Values:
        encoded, header = msgspec.json.encode(series), _header(self._own)
        encoded += b" " * (-len(encoded) % 8)
        start = _HEADER_BYTES + header[_USED]
        values_start = start + _ENTRY.size + len(encoded)
        if (end := values_start + 8 * count) > REGION_BYTES:
            self._warnings.warn("There is no room for more series, so /metrics lacks one of %s.", series.name)
            return private_values(count)
        self._own[start:values_start] = _ENTRY.pack(len(encoded), count) + encoded
        header[_USED] = end - _HEADER_BYTES  # last, so that no reader meets half an entry
        return self._own[values_start:end].cast("d")


def _lock_region(descriptor: int, regions: int) -> int:
    """Locks the first free region for as long as this process keeps the memory open, and returns its index."""
    for index in range(regions):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
        except (BlockingIOError, PermissionError):
            continue
        return index
    raise SetupError(f"The shared counters have room for {regions} processes, and that many are running.")


def _header(region: memoryview) -> memoryview:
    return region[:_HEADER_BYTES].cast("q")


def _entries(region: memoryview) -> Iterator[tuple[SeriesId, Values]]:
    start, used_end = _HEADER_BYTES, _HEADER_BYTES + _header(region)[_USED]
    while start < used_end:
        id_bytes, count = _ENTRY.unpack_from(region, start)
        values_start = start + _ENTRY.size + id_bytes
        series, start = _decode_id(region[start + _ENTRY.size : values_start]), values_start + 8 * count
        yield series, region[values_start:start].cast("d")
