"""Divides the time of loads that overlap among them, so that together they measure their source's whole rate."""

import contextlib
import time
from collections.abc import Callable, Iterator


class SharedClock:
    """A clock that runs at 1 / n of real time while n loads are timed on it."""

    def __init__(self, now_s: Callable[[], float] = time.monotonic) -> None:
        self._now_s = now_s
        self._loads = 0
        self._reading_s, self._read_at_s = 0.0, now_s()

    @contextlib.contextmanager
    def timing(self) -> Iterator[Callable[[], float]]:
        """Counts a load while the block runs. Yields a function that gives its share of the time so far."""
        began_s = self._read_s()
        self._loads += 1
        try:
            yield lambda: self._read_s() - began_s
        finally:
            self._read_s()
            self._loads -= 1

    def _read_s(self) -> float:
        earlier_s, self._read_at_s = self._read_at_s, self._now_s()
        self._reading_s += (self._read_at_s - earlier_s) / max(self._loads, 1)
        return self._reading_s
