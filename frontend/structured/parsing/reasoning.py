"""Finds where a model's reasoning ends: at its closing tag, or at calls that the model makes without closing it.

A tag that the reasoning only quotes does not end it, and neither does a call that it only drafts. A call is a draft if
text or the closing tag follows it, so calls in the reasoning are sent only when the answer ends.
"""

import re

from .calls import CallReader
from .cursor import Cursor, Scan, Sink

_NEWLINES = re.compile(r"\n*")
_BACKTICKS = re.compile(r"`*")
_DELIMITER = re.compile(r"(?<!`)``?(?!`)")
_FENCE = "```"
_FENCE_LINE = re.compile(r"^[ \t]*```(?![^\n]*[^`\n]`)", re.MULTILINE)


class ReasoningReader:
    """Reads from a cursor the reasoning that follows an opening tag, without the line breaks beside its tags."""

    def __init__(self, cursor: Cursor, closing: str, constrained: bool, calls: CallReader | None = None) -> None:
        """If the answer is `constrained`, its grammar ends the reasoning at the first closing tag and nowhere else."""
        self._cursor = cursor
        self._closing = closing
        self._constrained = constrained
        self._calls = None if constrained else calls
        self._unread = cursor.mark()  # where the text starts that the next two do not yet reflect
        self._in_fence = False
        self._span = ""  # the delimiter of the code span that is open on the current line
        self._fence_end = 0  # the offset at which the last fence that quotes a tag closes

    def read(self, sink: Sink) -> Scan[None]:
        """Passes on the reasoning. Takes its closing tag, but not the calls that end it instead."""
        cursor, calls = self._cursor, self._calls
        ends = ("\n" + self._closing, self._closing)
        triggers = [lead + each for each in (calls.triggers if calls else ()) for lead in ("\n\n", "\n", "")]
        yield from cursor.run(_NEWLINES)
        while marker := (yield from cursor.until((*ends, *triggers), sink)):
            mark = cursor.mark()
            if marker in ends:
                cursor.take(len(marker))
                if self._constrained or not (yield from self._quoted()):
                    return
                sink(marker)
            elif calls:
                last = yield from calls.only_calls_follow(self._closing)
                draft = cursor.rewind(mark)
                if last:
                    yield from cursor.run(_NEWLINES)
                    return
                sink(cursor.take(draft))

    def _quoted(self) -> Scan[bool]:
        """Whether the closing tag that has just been taken is in a code span or a code fence."""
        cursor = self._cursor
        self._follow(cursor.since(self._unread))
        self._unread = mark = cursor.mark()
        quoted = (bool(self._span) and (yield from self._span_closes())) or (
            self._in_fence and (cursor.offset < self._fence_end or (yield from self._fence_closes()))
        )
        cursor.rewind(mark)
        return quoted

    def _follow(self, text: str) -> None:
        """Updates the open fence and span for a text that ends with a closing tag."""
        self._in_fence ^= len(_FENCE_LINE.findall(text)) % 2 == 1
        _, new_line, line = text.rpartition("\n")
        self._span = "" if new_line else self._span
        for delimiter in _DELIMITER.findall(line):
            self._span = "" if delimiter == self._span else self._span or delimiter

    def _span_closes(self) -> Scan[bool]:
        """Whether the open span's delimiter comes again on this line, and does not look like the start of another."""
        cursor, between = self._cursor, list[str]()
        while (yield from cursor.until(("`", "\n"), between.append)) == "`":
            if (yield from cursor.run(_BACKTICKS)) == self._span:
                return not ("".join(between)[-1:].isspace() or (yield from cursor.peek()).isalnum())
        return False

    def _fence_closes(self) -> Scan[bool]:
        """Whether the open fence closes, with a closing tag after it. If no tag follows, this one is the end."""
        cursor, line = self._cursor, list[str]()
        yield from cursor.until((_FENCE,), lambda _: None)
        yield from cursor.until(("\n", self._closing), line.append)
        if "".join(line).rstrip().strip("`"):  # it names a language, so it opens a fence in the answer
            return False
        self._fence_end = cursor.offset
        return (yield from cursor.until((self._closing,), lambda _: None)) is not None
