"""What this machine's cores can do at best: the rate at which they read memory, and at which they multiply and add.

python -m tokenyard.bench.roofline
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ..worker.machine import usable_cores
from ..worker.ops.cpu.jit import kernel
from ..worker.ops.cpu.simd import PANEL, TILE_ROWS, product

_READ_BYTES = 1 << 30  # far more than the caches hold
_STREAMS = 1, 4  # some cores fetch most from one place, and others from several at once
_INNER = 256  # so that both operands stay in the L1 cache
_PRODUCTS = 50_000
_TRIALS = 40

_multiply = product(PANEL)


class Peaks(NamedTuple):
    """The best rates of all the cores together."""

    bytes_per_s: float
    flops_per_s: float  # in float32; a multiply-add counts as two


def measure() -> Peaks:
    """Measures both peaks. It takes a few seconds on all the cores, which should be otherwise idle."""
    cores = usable_cores()
    memory = np.ones((cores, max(_STREAMS), _READ_BYTES // (8 * cores * max(_STREAMS))), np.int64)
    reading_s = min(_reading_s(memory.reshape(cores, streams, -1)) for streams in _STREAMS)
    multiplying_s = _least_time_s(cores, lambda _: _multiply_often())
    return Peaks(memory.nbytes / reading_s, 2 * cores * _PRODUCTS * TILE_ROWS * _INNER * PANEL / multiplying_s)


def _reading_s(memory: npt.NDArray[np.int64]) -> float:
    """The shortest time in which each core reads its part of `memory`, [cores, streams, words]."""
    return _least_time_s(len(memory), lambda core: _read(memory[core]))


def _least_time_s(cores: int, work: Callable[[int], object]) -> float:
    """The shortest time in which every core does `work`, over several trials.

    Nothing makes a trial faster than the machine is, while compiling or another process makes some slower.
    """
    times_s = []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(_TRIALS):
            started_s = time.perf_counter()
            list(pool.map(work, range(cores)))
            times_s.append(time.perf_counter() - started_s)
    return min(times_s)


@kernel
def _read(streams: npt.NDArray[np.int64]) -> int:
    """Reads every cache line of `streams`, [streams, words], from all the streams at once."""
    total = 0
    for i in range(0, streams.shape[1], 8):  # one word brings in its whole cache line
        for stream in range(len(streams)):
            total += streams[stream, i]
    return total


@kernel
def _multiply_often() -> float:
    """Repeats the kernels' innermost product, on operands that stay in the L1 cache."""
    a, b = np.ones((TILE_ROWS, _INNER), np.float32), np.ones((_INNER, PANEL), np.float32)
    c = np.empty((TILE_ROWS, PANEL), np.float32)
    for _ in range(_PRODUCTS):
        _multiply(c, a, b)
    return float(c[0, 0])


if __name__ == "__main__":
    peaks = measure()
    print(
        f"{usable_cores()} cores: {peaks.bytes_per_s / 1e9:.1f} GB/s, {peaks.flops_per_s / 1e9:.0f} GFLOP/s in float32"
    )
