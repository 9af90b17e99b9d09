"""Ends a code completion at the first line that is indented too little, or that ends after a time limit."""

from msgspec import Struct


class LineLimits(Struct, frozen=True):
    """The limits of llama.cpp's `n_indent` and `t_max_predict_ms`."""

    min_indent: int = 0  # of each line but the first, in spaces and tabs
    timeout_s: float | None = None  # from the first token


class LineWatcher:
    """Applies `LineLimits` to one choice's text as it arrives."""

    def __init__(self, limits: LineLimits) -> None:
        self.reached = False
        self._limits = limits
        self._indent: int | None = None  # of the current line; None once the line has other text

    def push(self, text: str, elapsed_s: float) -> str:
        """Returns the part of `text` that is within the limits. The text ends once `reached` is set."""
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
