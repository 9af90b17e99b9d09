"""Parses one choice: first any reasoning, and then content and calls."""

import re
import sys

from msgspec import Struct

from ...core.events import ContentDelta
from ...core.tools import Toolset
from .calls import CallReader
from .cursor import Cursor, Scan, Sink
from .formats import END_THINK, HERMES, THINK, ReasoningFormat, ToolCallFormats
from .output import Output
from .quotes import CallFinder

_NEWLINES = re.compile(r"\n*")


class ReasoningState(Struct, frozen=True):
    format: ReasoningFormat
    begun: bool  # if not, there is reasoning only if the output opens with its tag
    stands_in: bool = False  # the reasoning is the content too, if that would be blank

    def read(self, cursor: Cursor, sink: Sink) -> Scan[str | None]:
        """Passes on the reasoning, up to its closing tag or to a call that ends it. A quoted call does not."""
        ends, triggers = ("\n" + END_THINK, END_THINK), self.format.other_ends
        return CallFinder(cursor, triggers, ends=ends).advance(sink) if triggers else cursor.until(ends, sink)


class ParserConfig(Struct, frozen=True):
    """What to look for in the answers to one request."""

    reasoning_state: ReasoningState | None = None
    tools: Toolset | None = None
    format: ToolCallFormats = (HERMES,)
    past_calls: int = 0

    @property
    def markers(self) -> tuple[str, ...]:
        """The text that must reach the parser, even where the tokenizer calls it special."""
        calls = [marker for call_format in self.format for marker in call_format.markers] if self.tools else []
        return (*calls, THINK, END_THINK) if self.reasoning_state else tuple(calls)


class Parser:
    def __init__(self, choice: int, parser_config: ParserConfig) -> None:
        self.done = False  # no more text is wanted
        self.reasoning_tokens = 0  # with the tags
        self._tokens = 0
        self._cursor = Cursor()
        self._output = Output(
            choice, lambda name, index: parser_config.format[0].call_id(name, parser_config.past_calls + index)
        )
        self._scan = self._read(parser_config)

    @property
    def called(self) -> bool:
        """Whether there are calls, and all are fit to be run."""
        return self._output.called

    def push(self, text: str) -> None:
        """Takes the text of one token."""
        self._tokens += 1
        self._cursor.feed(text)
        next(self._scan, None)

    def close(self, text: str = "") -> None:
        """Takes the last of the text, and lets out all that was held."""
        self._cursor.feed(text)
        self._cursor.ended = True
        next(self._scan, None)

    def drain(self) -> list[ContentDelta]:
        pieces, self._output.pieces = self._output.pieces, []
        return pieces

    def _read(self, parser_config: ParserConfig) -> Scan[None]:
        output, reasoning_state = self._output, parser_config.reasoning_state
        reasoning = (yield from self._read_reasoning(reasoning_state)) if reasoning_state else ""
        if parser_config.tools:
            yield from CallReader(self._cursor, output, parser_config.format, parser_config.tools).read()
        else:
            yield from self._cursor.until((), output.text)
        if reasoning_state and reasoning_state.stands_in and output.blank:
            output.text(reasoning)
        output.close()
        self.done = True

    def _read_reasoning(self, reasoning_state: ReasoningState) -> Scan[str]:
        """The line breaks beside the tags are left out, since templates write them again."""
        cursor = self._cursor
        if not (yield from cursor.accept(THINK)) and not reasoning_state.begun:
            return ""
        pieces = []

        def sink(text: str) -> None:
            pieces.append(text)
            self._output.reasoning(text)

        yield from cursor.run(_NEWLINES)
        yield from reasoning_state.read(cursor, sink)
        self.reasoning_tokens = self._tokens
        yield from _leave_reasoning(cursor)
        return "".join(pieces)


class ReasoningSplitter:
    """Tells the raw reasoning, with its tags, from what follows it, for a stage that comes before the parser."""

    def __init__(self, reasoning_state: ReasoningState) -> None:
        self._cursor = Cursor()
        self._scan = self._read(reasoning_state)
        self._held = ""  # while it may or may not open the reasoning
        self._inside = self._past = False

    def split(self, text: str, last: bool = False) -> tuple[str, str]:
        if self._past:
            return "", text
        self._cursor.feed(text)
        self._cursor.ended = last
        next(self._scan, None)
        text, self._held = self._held + text, ""
        if self._past:
            edge = max(0, len(text) - len(self._cursor.take(sys.maxsize)))
            return text[:edge], text[edge:]
        if self._inside:
            return text, ""
        self._held = text
        return "", ""

    def _read(self, reasoning_state: ReasoningState) -> Scan[None]:
        self._inside = reasoning_state.begun or (yield from self._cursor.accept(THINK))
        if self._inside:
            yield from reasoning_state.read(self._cursor, lambda _: None)
            yield from _leave_reasoning(self._cursor)
        self._past = True


def _leave_reasoning(cursor: Cursor) -> Scan[None]:
    if (yield from cursor.accept(END_THINK)):
        yield from cursor.run(_NEWLINES)
