"""Decides how many of a batch's requests may be open at once. It does no I/O, and is given the time."""

import math

DOUBLING_S = 0.5

_MOST_DOUBLINGS = 64


class Window:
    """A limit on open requests, which is the `capacity` until the server turns one away.

    It then falls to the number that the server still holds, so a request is sent only when another has ended. Once the
    server's `Retry-After` has passed, it doubles every `DOUBLING_S`. It does not wait for answers to grow, since each
    may take minutes.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._held = 0
        self._held_until_s = -math.inf

    def size(self, now_s: float) -> int:
        if now_s < self._held_until_s:
            return min(self._held, self.capacity)
        doublings = min((now_s - self._held_until_s) / DOUBLING_S, _MOST_DOUBLINGS)
        return min(int(max(self._held, 1) * 2**doublings), self.capacity)

    def turned_away(self, still_open: int, retry_after_s: float, now_s: float) -> None:
        self._held = still_open
        self._held_until_s = now_s + retry_after_s
