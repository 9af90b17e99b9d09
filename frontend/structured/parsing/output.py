"""Collects what the readers find in one choice, as events."""

from collections.abc import Callable

from ...core.events import Arguments, ContentDelta, Reasoning, Text, ToolCall
from .values import decode


class Output:
    """Whitespace before a call is the format's and not the content's, so it is held until more content follows."""

    def __init__(self, choice: int, call_id: Callable[[str, int], str]) -> None:
        self.pieces: list[ContentDelta] = []
        self.calls = 0
        self.sound_calls = 0  # those whose arguments are a whole JSON object
        self.blank = True  # no content so far, and no call
        self._choice = choice
        self._call_id = call_id
        self._spaces: list[str] = []
        self._arguments: list[str] = []

    @property
    def called(self) -> bool:
        """Whether there are calls, and all are fit to be run."""
        return 0 < self.calls == self.sound_calls

    def reasoning(self, text: str) -> None:
        self.pieces.append(Reasoning(self._choice, text))

    def text(self, text: str) -> None:
        if visible := text.rstrip():
            self.blank = False
            self.pieces.append(Text(self._choice, "".join(self._spaces) + visible))
            self._spaces.clear()
        self._spaces.append(text[len(visible) :])

    def open_call(self, name: str) -> None:
        self.blank = False
        self.pieces.append(ToolCall(self._choice, self.calls, self._call_id(name, self.calls), name, ""))
        self.calls += 1
        self._spaces.clear()
        self._arguments.clear()

    def arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self.pieces.append(Arguments(self._choice, self.calls - 1, text))

    def close_call(self) -> None:
        self.sound_calls += isinstance(decode("".join(self._arguments)), dict)

    def close(self) -> None:
        if not self.calls and (spaces := "".join(self._spaces)):
            self.pieces.append(Text(self._choice, spaces))
