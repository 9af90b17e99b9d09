"""Ends a code completion at a line: one that leaves the block, or the first to end after a time limit."""

from msgspec import Struct


class LineLimits(Struct, frozen=True):
    min_indent: int = 0  # of each line but the first, in spaces and tabs
    timeout_s: float | None = None  # from the first token


class LineWatcher:
    def __init__(self, limits: LineLimits) -> None:
        self.reached = False
        self._limits = limits
        self._indent: int | None = None  # so far, while a new line has nothing else

    def push(self, text: str, elapsed_s: float) -> str:
        """The part of `text` that is within the limits. Once `reached` is set, there is no more."""
        late = self._limits.timeout_s is not None and elapsed_s > self._limits.timeout_s
        for index, char in enumerate(text):
            if self._indent is not None and char in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._limits.min_indent:
                self.reached = True
                return text[:index]
            elif char == "\n" and late:
                self.reached = True
                return text[: index + 1]
            else:
                self._indent = 0 if char == "\n" else None
        return text
