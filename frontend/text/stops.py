"""Finds stop strings in text that arrives in pieces. The result does not depend on where the pieces are cut."""

import bisect
from collections.abc import Iterable


class StopMatcher:
    """Cuts one choice's text at the first stop string, holding back only text that could still begin one."""

    def __init__(self, stops: Iterable[str], keeps_stop: bool = False) -> None:
        """With `keeps_stop`, the text is cut after the stop string, and not before it."""
        self.matched: str | None = None
        self._stops = sorted(stops)
        self._keeps_stop = keeps_stop
        self._held = ""

    def push(self, text: str) -> str:
        """Takes more text, and returns what is now known to precede any stop. The text ends once `matched` is set."""
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(found)  # the first to be complete, and of those the longest
            self.matched = text[start:end]
            return text[: end if self._keeps_stop else start]
        start = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Returns the text that was held back, at the end of the choice."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect.bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
