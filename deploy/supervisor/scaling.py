"""Decides how many workers a pool should have. It has no I/O, and the time is passed in.

A pool grows when it is full, and shrinks to where it is at most `SLACK` full, so that it does not flap.
"""

import math
from collections import deque
from statistics import fmean
from typing import NamedTuple

from ...protocol.routing import SILENCE_S, Member
from ..planning.plan import Delays, Pool

KV_PRESSURE = 0.9
"""With this share of the blocks in use, sequences are about to be preempted."""

PERSISTENCE = 0.75
"""The share of the delay for which a pool must be overloaded. Less is a burst, over before a worker could load."""

SLACK = 0.6
"""A pool shrinks only to a size at which it would be at most this full."""


class _Sample(NamedTuple):
    """A pool's load at one moment."""

    time_s: float
    overloaded: bool
    held: float  # how many workers its sequences would fill, by slots or by KV
    prefilling: int  # workers with prompt tokens to compute


class Scaler:
    """Chooses one pool's size from a window of samples of its load."""

    def __init__(self, pool: Pool, delays: Delays) -> None:
        self._pool = pool
        self._delays = delays
        self._samples: deque[_Sample] = deque()  # all taken with the pool at its present size, and with no gap
        self._size = pool.size

    def advise(self, size: int, ready: list[Member], now_s: float) -> int:
        """Records the pool's load, and returns the size that it should have. It cannot grow while a worker loads."""
        gap = self._samples and now_s - self._samples[-1].time_s > SILENCE_S  # the router has been away
        if size != self._size or not ready or gap:
            self._size = size
            self._samples.clear()
        if not ready:
            return size
        self._samples.append(_sample(ready, len(ready) == size, now_s))
        while len(self._samples) > 1 and now_s - self._samples[1].time_s >= max(self._delays.up_s, self._delays.down_s):
            self._samples.popleft()

        recent = self._window(self._delays.up_s)
        if recent and recent[-1].overloaded and fmean(sample.overloaded for sample in recent) >= PERSISTENCE:
            needed = math.ceil(fmean(sample.held for sample in recent))
            return min(max(size + 1, needed), 2 * size, self._pool.max_size)
        if recent := self._window(self._delays.down_s):
            # Prefills are brief, so their mean counts. Sequences stay, and need room at their peak.
            busy = max(fmean(sample.prefilling for sample in recent), *(sample.held for sample in recent))
            return max(min(size, math.ceil(busy / SLACK)), self._pool.size)
        return size

    def _window(self, length_s: float) -> list[_Sample]:
        """The samples of the last `length_s`, or an empty list if they do not yet cover that long."""
        start_s = self._samples[-1].time_s - length_s
        return [each for each in self._samples if each.time_s >= start_s] if self._samples[0].time_s <= start_s else []


def _sample(ready: list[Member], all_ready: bool, now_s: float) -> _Sample:
    loads = [member.occupancy for member in ready]
    kv = sum(load.blocks_in_use / load.blocks_total for load in loads if load.blocks_total)
    slots = sum(
        (member.occupancy.running + member.occupancy.waiting) / member.worker.card.max_num_seqs
        for member in ready
        if member.worker.card
    )
    queueing = sum(load.waiting for load in loads) >= len(ready)
    overloaded = all_ready and (queueing or kv >= KV_PRESSURE * len(ready))
    return _Sample(now_s, overloaded, max(kv, slots), sum(load.queued_tokens > 0 for load in loads))
