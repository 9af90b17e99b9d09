"""Tells a call that the model makes from one that it only quotes, in a Markdown code fence or code span.

A call is quoted if a fence or span is open where it starts, and is closed after it. A fence or span that is never
closed quotes nothing. So from a call inside an open one, the text is held back until it closes or the text ends.
Text is searched for delimiters only when a call turns up, so text without calls streams at no extra cost.

Delimiters in the reasoning or in a call's own arguments count for nothing. Where it is unclear where a fence ends, a
call that a fence follows is taken to be quoted, because not running a call is the safer mistake.
"""

import re
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from .cursor import Cursor, Scan, Sink

_DELIMITER = re.compile(r"(\\?)(`+|~{3,})")  # with the backslash that may escape its first character
_FENCE_LINE = re.compile(r"(?P<indent>[\s>*+\-\d.)]*)(?P<delimiter>`{3,}(?=[^`]*$)|~{3,})(?P<info>.*)")
_LATE_FENCE = re.compile(r"(?P<indent>)(?:(?!```).)*[^`\\](?P<delimiter>`{3,})(?P<info>[\w+#-]*)\s*$")
"""A fence that a model opens at the end of a line of prose, although Markdown does not allow that."""
_MARKDOWN = ("markdown", "md")  # a fence of this language may well hold other fences
_FENCE_CHARS = 3
_SPARE_INDENT = 3  # how much further in than the opening line Markdown lets the closing one be


class _Fence(Struct):
    """An open code fence."""

    delimiter: str
    indent: int
    calls_before: int  # how many of `Quotes.calls` came before it opened
    ambiguous: bool = False  # a line in it may have been meant to close it, or to open a fence within it


class Quotes:
    """Follows the fences and spans of a text, and forgets each call that turns out to be within one."""

    def __init__(self) -> None:
        self.calls: deque[tuple[int, str]] = deque()  # the offset and trigger of each call not known to be quoted
        self._fence: _Fence | None = None
        self._spans: dict[str, int] = {}  # for each open delimiter, how many of the calls came before it

    @property
    def open(self) -> bool:
        """Whether a fence or a span is open at the end of the text read so far."""
        return bool(self._fence or self._spans)

    def read(self, text: str, starts_line: bool = False) -> None:
        """Takes the next text that is outside calls. It must end at a call, a line break or the end of all text."""
        lines = text.split("\n")
        for number, line in enumerate(lines):
            if line.strip():
                self._read_line(line)
            elif (number or starts_line) and number < len(lines) - 1:  # a span ends with its paragraph
                self._spans = {each: calls for each, calls in self._spans.items() if len(each) >= _FENCE_CHARS}

    def _read_line(self, line: str) -> None:
        fence_line = _FENCE_LINE.match(line)
        if self._fence and self._fence.delimiter in line:
            self._read_closing(self._fence, line, fence_line)
        elif not self._fence and (opening := fence_line or _LATE_FENCE.match(line)) and self._opens(opening):
            # If a span with this delimiter is open, the line may have been meant to close that span instead.
            ambiguous = opening["info"].strip() in _MARKDOWN or opening["delimiter"] in self._spans
            self._fence = _Fence(opening["delimiter"], len(opening["indent"]), len(self.calls), ambiguous)
            self._spans.clear()
        else:
            for backslash, delimiter in _DELIMITER.findall(line):
                # Within a span a backslash escapes nothing.
                if delimiter := delimiter[1:] if backslash and delimiter not in self._spans else delimiter:
                    self._toggle_span(delimiter)

    def _read_closing(self, fence: _Fence, line: str, fence_line: re.Match[str] | None) -> None:
        """Reads a line that has the open fence's delimiter, which makes the calls in the fence so far quoted.

        After a sloppy closing line the inside cannot be told from the outside, so the fence stays open for good.
        """
        self._forget_calls(fence.calls_before)
        indent = len(line) - len(rest := line.lstrip(" \t>"))
        if not rest.rstrip().strip(fence.delimiter) and indent <= fence.indent + _SPARE_INDENT:
            self._fence = fence if fence.ambiguous else None
            self._spans.clear()
        elif fence_line or line.rstrip().endswith(fence.delimiter):
            fence.ambiguous = True

    def _opens(self, opening: re.Match[str]) -> bool:
        """Whether a line that could open a fence does so. It does not if it closes a span that has a call."""
        return self._spans.get(opening["delimiter"], len(self.calls)) == len(self.calls)

    def _toggle_span(self, delimiter: str) -> None:
        if delimiter not in self._spans:
            self._spans[delimiter] = len(self.calls)
            return
        self._forget_calls(self._spans[delimiter])
        while delimiter in self._spans:  # with those that were opened within it
            self._spans.popitem()

    def _forget_calls(self, kept: int) -> None:
        while len(self.calls) > kept:
            self.calls.pop()


class CallFinder:
    """Finds the triggers of the calls that are not quoted.

    `skip` consumes the call whose trigger is next, so that delimiters in its arguments close nothing.
    """

    def __init__(
        self, cursor: Cursor, triggers: tuple[str, ...], skip: Callable[[str], Scan[object]] | None = None
    ) -> None:
        self._cursor = cursor
        self._triggers = triggers
        self._skip = skip
        self._quotes = Quotes()
        self._unread = cursor.mark()  # where the text starts that `_quotes` has yet to see
        self._settled = False  # the end has been seen, so the calls that `_quotes` has left are all the real ones

    def advance(self, sink: Sink) -> Scan[str | None]:
        """Passes on the text before the next unquoted trigger. Returns that trigger untaken, or None at the end."""
        cursor, quotes = self._cursor, self._quotes
        while not self._settled:
            trigger = yield from cursor.until(self._triggers, sink)
            if trigger is None:
                return None
            quotes.read(cursor.since(self._unread).rstrip())  # some formats write a blank line before a call
            self._unread = start = cursor.mark()
            if not quotes.open:
                return trigger
            yield from self._look_ahead(trigger)
            held = cursor.rewind(start)
            self._settled = bool(quotes.calls)
            if not self._settled:
                sink(cursor.take(held))
                self._unread = cursor.mark()
        while quotes.calls:
            offset, trigger = quotes.calls.popleft()
            if offset >= cursor.offset:  # or else it was read with the call before it
                if offset > cursor.offset:
                    sink(cursor.take(offset - cursor.offset))
                return trigger
        yield from cursor.until((), sink)
        return None

    def passed_call(self) -> None:
        """Notes that the text consumed since the last trigger was a call, so delimiters in it are ignored."""
        self._unread = self._cursor.mark()

    def _look_ahead(self, trigger: str) -> Scan[None]:
        """Reads a line or a call at a time, until every call so far is known to be quoted, or to the end."""
        cursor, quotes = self._cursor, self._quotes
        marker: str | None = trigger
        while marker is not None:
            if marker != "\n":
                quotes.calls.append((cursor.offset, marker))
            if marker != "\n" and self._skip:
                yield from self._skip(marker)
            else:
                cursor.take(len(marker))
            pieces: list[str] = []
            starts_line = marker == "\n"
            marker = yield from cursor.until((*self._triggers, "\n"), pieces.append)
            quotes.read("".join(pieces) + ("\n" if marker == "\n" else ""), starts_line)
            if not quotes.calls:
                return
