"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    """A virtual clock that jumps from event to event. Events at one instant run in the order of their scheduling."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def call_at(self, when_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when_s, next(self._numbers), callback))

    def run(self) -> None:
        """Runs the scheduled callbacks until none is left."""
        while self._events:
            self.now_s, _, callback = heapq.heappop(self._events)
            callback()
