"""Collects what the parser finds in one choice, as content deltas."""

from collections.abc import Callable

from ...core.events import Arguments, ContentDelta, Reasoning, Text, ToolCall
from .values import decode


class Output:
    """The deltas of one choice that have yet to be drained, and a count of its tool calls.

    Whitespace before a call belongs to the format and not to the content, so trailing whitespace is held back until
    more content follows.
    """

    def __init__(self, choice: int, call_id: Callable[[str, int], str]) -> None:
        self.pieces: list[ContentDelta] = []
        self.calls = 0
        self.complete_calls = 0  # calls whose arguments are a complete JSON object
        self.blank = True  # no content so far, and no call
        self._choice = choice
        self._call_id = call_id
        self._spaces: list[str] = []
        self._arguments: list[str] = []

    @property
    def called(self) -> bool:
        """Whether there are tool calls, and all of them have a complete JSON object as their arguments."""
        return 0 < self.calls == self.complete_calls

    def reasoning(self, text: str) -> None:
        self.pieces.append(Reasoning(self._choice, text))

    def text(self, text: str) -> None:
        if visible := text.rstrip():
            self.blank = False
            self.pieces.append(Text(self._choice, "".join(self._spaces) + visible))
            self._spaces.clear()
        self._spaces.append(text[len(visible) :])

    def new_paragraph(self) -> None:
        """Sets any further content apart from the content so far."""
        if not self.blank:
            self._spaces = ["\n\n"]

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
        self.complete_calls += isinstance(decode("".join(self._arguments)), dict)

    def close(self) -> None:
        """Ends the choice. Whitespace that was held back is content after all, if no call came."""
        if not self.calls and (spaces := "".join(self._spaces)):
            self.pieces.append(Text(self._choice, spaces))
