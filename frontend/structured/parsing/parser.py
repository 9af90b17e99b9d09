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
    """A model's reasoning format, and whether the prompt has already opened the reasoning."""

    format: ReasoningFormat
    begun: bool  # if not, there is reasoning only if the output opens with its tag
    fills_blank_content: bool = False  # if the content would be blank, the reasoning is repeated as the content

    def read(self, cursor: Cursor, sink: Sink) -> Scan[str | None]:
        """Passes on the reasoning, up to its closing tag or to a call that ends it. A quoted call does not."""
        ends, triggers = ("\n" + END_THINK, END_THINK), self.format.other_ends
        return CallFinder(cursor, triggers, ends=ends).advance(sink) if triggers else cursor.until(ends, sink)


class ParserConfig(Struct, frozen=True):
    """What the parser looks for in the answers to one request: reasoning, tool calls, both or neither."""

    reasoning_state: ReasoningState | None = None
    tools: Toolset | None = None
    call_formats: ToolCallFormats = (HERMES,)
    past_calls: int = 0  # in the conversation, for formats that number their calls

    @property
    def markers(self) -> tuple[str, ...]:
        """The formats' fixed texts, which must reach the parser even if they are special tokens."""
        calls = [marker for call_format in self.call_formats for marker in call_format.markers] if self.tools else []
        return (*calls, THINK, END_THINK) if self.reasoning_state else tuple(calls)


class Parser:
    """Splits one choice's text, as it arrives, into deltas of reasoning, content and tool calls."""

    def __init__(self, choice: int, parser_config: ParserConfig) -> None:
        self.done = False  # no more text is wanted
        self.reasoning_tokens = 0  # including those of its tags
        self._tokens = 0
        self._cursor = Cursor()
        self._output = Output(
            choice, lambda name, index: parser_config.call_formats[0].call_id(name, parser_config.past_calls + index)
        )
        self._scan = self._read(parser_config)

    @property
    def called(self) -> bool:
        """Whether there are tool calls, and all of them have a complete JSON object as their arguments."""
        return self._output.called

    def push(self, text: str) -> None:
        """Takes the text of one token."""
        self._tokens += 1
        self._cursor.feed(text)
        next(self._scan, None)

    def close(self, text: str = "") -> None:
        """Takes the last of the text, and releases all that was held back."""
        self._cursor.feed(text)
        self._cursor.ended = True
        next(self._scan, None)

    def drain(self) -> list[ContentDelta]:
        """Returns the deltas that were found since the last call."""
        pieces, self._output.pieces = self._output.pieces, []
        return pieces

    def _read(self, parser_config: ParserConfig) -> Scan[None]:
        output, reasoning_state = self._output, parser_config.reasoning_state
        reasoning = (yield from self._read_reasoning(reasoning_state)) if reasoning_state else ""
        if parser_config.tools:
            yield from CallReader(self._cursor, output, parser_config.call_formats, parser_config.tools).read()
        else:
            yield from self._cursor.until((), output.text)
        if reasoning_state and reasoning_state.fills_blank_content and output.blank:
            output.text(reasoning)
        output.close()
        self.done = True

    def _read_reasoning(self, reasoning_state: ReasoningState) -> Scan[str]:
        """Emits and returns the reasoning, without the line breaks beside its tags, which templates write again."""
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
    """Separates the raw reasoning, with its tags, from the answer, so that stop strings apply only to the answer."""

    def __init__(self, reasoning_state: ReasoningState) -> None:
        self._cursor = Cursor()
        self._scan = self._read(reasoning_state)
        self._held = ""  # text that may yet turn out to be the opening tag
        self._inside = self._past = False

    def split(self, text: str, last: bool = False) -> tuple[str, str]:
        """Takes more text, and returns the part that is reasoning and the part that follows the reasoning."""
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
    """Consumes the closing tag and the line breaks after it, if that tag is next."""
    if (yield from cursor.accept(END_THINK)):
        yield from cursor.run(_NEWLINES)
