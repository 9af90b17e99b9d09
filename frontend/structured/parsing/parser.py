"""Parses one choice: first any reasoning, and then content and calls."""

import bisect
import re

from msgspec import Struct

from ...core.events import ContentDelta
from ...core.tools import Toolset
from .calls import CallReader
from .cursor import Cursor, Scan, Sink
from .formats import CHANNEL, CONSTRAIN, END, HERMES, MESSAGE, START, ReasoningFormat, ToolCallFormats
from .harmony import HarmonyReader, Header
from .output import Output
from .reasoning import ReasoningReader

_NEWLINES = re.compile(r"\n*")


class ReasoningState(Struct, frozen=True):
    """A model's reasoning format, and whether the prompt has already opened the reasoning."""

    format: ReasoningFormat
    begun: bool  # if not, there is reasoning only if the output opens with its tag
    fills_blank_content: bool = False  # if the content would be blank, the reasoning is repeated as the content


class ParserConfig(Struct, frozen=True):
    """What the parser looks for in the answers to one request: reasoning, tool calls, both or neither."""

    reasoning_state: ReasoningState | None = None
    tools: Toolset | None = None
    call_formats: ToolCallFormats = (HERMES,)
    past_calls: int = 0  # in the conversation, for formats that number their calls
    constrained: bool = False  # a grammar holds the answer, so no closing tag can be a mere quotation

    @property
    def harmony(self) -> bool:
        """Whether the answer is read as a series of Harmony's messages."""
        state = self.reasoning_state
        return bool((state and state.format.harmony) or (self.tools and self.call_formats[0].harmony))

    @property
    def markers(self) -> tuple[str, ...]:
        """The formats' fixed texts, which must reach the parser even if they are special tokens."""
        calls = [marker for call_format in self.call_formats for marker in call_format.markers] if self.tools else []
        tags = (state.format.opening, state.format.closing) if (state := self.reasoning_state) else ()
        return (*calls, *tags, *((START, CHANNEL, CONSTRAIN, MESSAGE, END) if self.harmony else ()))


class Parser:
    """Splits one choice's text, as it arrives, into deltas of reasoning, content and tool calls."""

    def __init__(self, choice: int, parser_config: ParserConfig) -> None:
        self.done = False  # no more text is wanted
        self.reasoning_tokens = 0  # including those of its tags
        self._config = parser_config
        self._token_ends = [0]  # for each count of tokens, the length of their text
        self._reasoning: list[str] = []
        self._cursor = Cursor()
        self._output = Output(
            choice, lambda name, index: parser_config.call_formats[0].call_id(name, parser_config.past_calls + index)
        )
        self._scan = self._read()

    @property
    def called(self) -> bool:
        """Whether there are tool calls, and all of them have a complete JSON object as their arguments."""
        return self._output.called

    def push(self, text: str) -> None:
        """Takes the text of one token."""
        self._token_ends.append(self._token_ends[-1] + len(text))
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

    def _read(self) -> Scan[None]:
        cursor, output, config = self._cursor, self._output, self._config
        calls = CallReader(cursor, output, config.call_formats, config.tools) if config.tools else None
        if config.harmony:
            yield from self._read_harmony(calls)
        else:
            if (yield from _read_reasoning(cursor, config, self._emit_reasoning, calls)):
                self._count_reasoning()
                yield from cursor.run(_NEWLINES)
            yield from calls.read() if calls else cursor.until((), output.text)
        if config.reasoning_state and config.reasoning_state.fills_blank_content and output.blank:
            output.text("".join(self._reasoning))
        output.close()
        self.done = True

    def _read_harmony(self, calls: CallReader | None) -> Scan[None]:
        config = self._config
        reader = _harmony_reader(self._cursor, config)
        sink = self._emit_reasoning if config.reasoning_state else self._output.text
        header = yield from reader.read_analysis(sink)
        if self._reasoning:
            self._count_reasoning()
        if calls and not config.call_formats[0].harmony and header == Header():
            yield from calls.read()
        else:
            yield from reader.read_answer(header, self._output, sink, calls)

    def _emit_reasoning(self, text: str) -> None:
        self._reasoning.append(text)
        self._output.reasoning(text)

    def _count_reasoning(self) -> None:
        """Counts the tokens up to the cursor as reasoning. More may have arrived, to show where it ends."""
        tokens = bisect.bisect_left(self._token_ends, self._cursor.offset)
        self.reasoning_tokens = min(tokens, len(self._token_ends) - 1)


class ReasoningSplitter:
    """Separates the raw reasoning, with its tags, from the answer, so that stop strings apply only to the answer."""

    def __init__(self, parser_config: ParserConfig) -> None:
        self._cursor = Cursor()
        self._scan = self._read(parser_config)
        self._held = ""  # text that has arrived, and is not yet known to be reasoning
        self._released = 0  # how many characters have been returned as reasoning
        self._known = 0  # how many characters are known to be reasoning
        self._past = False

    def split(self, text: str, last: bool = False) -> tuple[str, str]:
        """Takes more text, and returns the part that is reasoning and the part that follows the reasoning."""
        if self._past:
            return "", text
        self._cursor.feed(text)
        self._cursor.ended = last
        next(self._scan, None)
        text, edge, self._released = self._held + text, self._known - self._released, self._known
        self._held = "" if self._past else text[edge:]
        return text[:edge], text[edge:] if self._past else ""

    def _read(self, parser_config: ParserConfig) -> Scan[None]:
        if parser_config.harmony:
            yield from _harmony_reader(self._cursor, parser_config).read_analysis(self._advance)
        elif (yield from _read_reasoning(self._cursor, parser_config, self._advance)):
            self._advance()
            yield from self._cursor.run(_NEWLINES)
        self._advance()
        self._past = True

    def _advance(self, _: str = "") -> None:
        self._known = self._cursor.offset


def _harmony_reader(cursor: Cursor, config: ParserConfig) -> HarmonyReader:
    return HarmonyReader(
        cursor, config.constrained, begun=bool(config.reasoning_state and config.reasoning_state.begun)
    )


def _read_reasoning(cursor: Cursor, config: ParserConfig, sink: Sink, calls: CallReader | None = None) -> Scan[bool]:
    """Passes on the reasoning with which an answer starts, and returns whether there was any."""
    state = config.reasoning_state
    if state is None or not ((yield from cursor.accept(state.format.opening)) or state.begun):
        return False
    yield from ReasoningReader(cursor, state.format.closing, config.constrained, calls).read(sink)
    return True
