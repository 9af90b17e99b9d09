"""Notices when a choice has fallen into a loop, in which it repeats the same few tokens."""

from collections import deque
from itertools import islice
from typing import Annotated

from msgspec import Meta, Struct

from ..core.ranges import Count

MAX_PATTERN_TOKENS = 512


class RepetitionLimits(Struct, frozen=True):
    """What counts as a loop: a pattern of tokens, of a size within these bounds, `min_count` times in a row."""

    max_pattern_size: Annotated[int, Meta(ge=0, le=MAX_PATTERN_TOKENS)] = 0
    """0 looks for no loop."""
    min_pattern_size: Count = 0
    min_count: Count = 0

    def __post_init__(self) -> None:
        if self.max_pattern_size and (self.min_pattern_size > self.max_pattern_size or self.min_count < 2):
            raise ValueError("It needs a `min_count` of at least 2, and a `min_pattern_size` within `max_pattern_size`")


class RepetitionDetector:
    """Follows one choice's tokens, at a cost for each that grows only with `max_pattern_size`."""

    def __init__(self, limits: RepetitionLimits) -> None:
        self._min_size = max(limits.min_pattern_size, 1)
        self._repeats = limits.min_count - 1
        self._recent: deque[int] = deque(maxlen=limits.max_pattern_size)  # the latest first
        self._streaks: dict[int, int] = {}  # by size: how many tokens in a row have equalled the one that far back

    def push(self, token: int) -> bool:
        """Takes the next token, and returns whether the tokens now end with a loop."""
        earlier = enumerate(islice(self._recent, self._min_size - 1, None), self._min_size)
        self._streaks = {size: self._streaks.get(size, 0) + 1 for size, other in earlier if other == token}
        self._recent.appendleft(token)
        return any(streak >= size * self._repeats for size, streak in self._streaks.items())
