"""Counters and histograms that cost a token next to nothing, and that add up over the frontends on one port.

Each number is a cell of one array, which only its own frontend's loop writes, so there is no lock to take. Frontends
that share a port declare the same series, and keep their arrays in files in one folder. The file of one that has died
stays there, so no total ever falls.
"""

import itertools
import math
import mmap
import tempfile
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

Cells: TypeAlias = "memoryview[float]"

# fmt: off
BOUNDS_S = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75,
            1.0, 1.5, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
# fmt: on

_CELL_BYTES = 8
_SUFFIX = ".tallies"


class Counter:
    """A name, and a series for each combination of its labels' values. All of them exist from the start, at 0."""

    width = 1  # cells for each series

    def __init__(self, name: str, meaning: str, **labels: Iterable[str]) -> None:
        self._name, self._meaning, self._labels = f"tokenyard_{name}", meaning, list(labels)
        self._series = list(itertools.product(*labels.values()))
        self._cells: dict[tuple[str, ...], Cells] = {}
        self.size = self.width * len(self._series)

    def keep_in(self, cells: Cells) -> None:
        self._cells = {values: cells[start : start + self.width] for values, start in self._starts()}

    def add(self, amount: float, *labels: str) -> None:
        self._cells[labels][0] += amount

    def report(self, totals: Sequence[float]) -> Metric:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, start in self._starts():
            family.add_metric(values, totals[start])
        return family

    def _starts(self) -> Iterator[tuple[tuple[str, ...], int]]:
        return zip(self._series, itertools.count(0, self.width))


class Histogram(Counter):
    """Of durations."""

    width = len(BOUNDS_S) + 2  # the buckets, one for the rest, and the sum

    def add(self, amount: float, *labels: str) -> None:
        cells = self._cells[labels]
        cells[bisect_left(BOUNDS_S, amount)] += 1
        cells[-1] += amount

    def report(self, totals: Sequence[float]) -> Metric:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        bounds = [*map(str, BOUNDS_S), "+Inf"]
        for values, start in self._starts():
            *counts, sum_s = totals[start : start + self.width]
            family.add_metric(values, list(zip(bounds, itertools.accumulate(counts), strict=True)), sum_s)
        return family


class Tallies:
    """Gives the counters their cells: in a new file in `folder`, or with no folder in private memory."""

    def __init__(self, counters: Sequence[Counter], folder: Path | None) -> None:
        ends = list(itertools.accumulate((counter.size for counter in counters), initial=0))
        self._spans = dict(zip(counters, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
        self._folder = folder
        self._cells = memoryview(_memory(ends[-1] * _CELL_BYTES, folder)).cast("d")
        for counter, span in self._spans.items():
            counter.keep_in(self._cells[span])

    def report(self) -> list[Metric]:
        totals = list(self._cells)
        if self._folder is not None:
            arrays = [array("d", path.read_bytes()) for path in self._folder.glob(f"*{_SUFFIX}")]
            totals = list(map(math.fsum, itertools.zip_longest(*arrays, fillvalue=0.0)))  # a new one is empty
        return [counter.report(totals[span]) for counter, span in self._spans.items()]


def _memory(size_bytes: int, folder: Path | None) -> bytearray | mmap.mmap:
    if folder is None:
        return bytearray(size_bytes)
    with tempfile.NamedTemporaryFile(dir=folder, suffix=_SUFFIX, delete=False) as file:
        file.truncate(size_bytes)
        return mmap.mmap(file.fileno(), size_bytes)
