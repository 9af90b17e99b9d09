"""Reads gpt-oss's Harmony format, in which an answer is a series of messages, each with a header.

A header names a channel and, for a call, a recipient. The `analysis` channel is reasoning, and the others are content.
"""

from msgspec import Struct

from ...core.tools import NAME
from .calls import CallReader
from .cursor import SPACES, Cursor, Scan, Sink
from .formats import CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START
from .output import Output
from .quotes import CallFinder
from .reasoning import ReasoningReader

_TO = "to="


class Header(Struct):
    """What a message's header says. Its parts may come in any order, and a text with no header is a final message."""

    channel: str = "final"
    recipient: str = ""


class HarmonyReader:
    """Reads Harmony's messages from a cursor."""

    def __init__(self, cursor: Cursor, constrained: bool, begun: bool) -> None:
        """If the reasoning has `begun`, the prompt has the first header."""
        self._cursor = cursor
        self._constrained = constrained
        self._begun = begun
        self._reasoned = False

    def read_analysis(self, sink: Sink) -> Scan[Header]:
        """Passes on the reasoning in the messages that come next, and returns the header of the message after them."""
        if self._begun and not self._reasoned:
            yield from self._reasoning(sink)
        while (header := (yield from self._header())) == Header("analysis"):
            yield from self._reasoning(sink)
        return header

    def read_answer(self, header: Header, output: Output, reasoning: Sink, calls: CallReader | None) -> Scan[None]:
        """Reads the message whose header has been read, and those after it, up to the last call or the end."""
        cursor = self._cursor
        while (yield from cursor.peek()):
            if header.recipient and calls and (yield from self._call(header.recipient, calls)):
                if not (calls.parallel and (yield from cursor.accept(END))):
                    return  # `<|call|>` ends the turn, even for a checkpoint that does not list it as a stop
            elif header.channel == "analysis":
                yield from self._reasoning(reasoning)
            elif header.channel == "final" and self._constrained:
                yield from cursor.until((), output.text)
            elif (yield from self._content(output)):
                cursor.take(len(END))
            header = yield from self.read_analysis(reasoning)

    def _call(self, recipient: str, calls: CallReader) -> Scan[bool]:
        """Reads a message as a call, and returns whether it was one.

        A call goes to `functions.NAME`, or to an offered tool by its bare name. Any other recipient is one of the
        model's built-in tools, which are not run.
        """
        name = recipient.removeprefix(FUNCTIONS)
        return bool(name) and (name != recipient or calls.offers(name)) and (yield from calls.json_call(name))

    def _content(self, output: Output) -> Scan[str | None]:
        """Passes on a message's body as content, and returns the marker that ends it, untaken."""
        output.new_paragraph()
        if self._constrained:
            return self._cursor.until((END,), output.text)
        return CallFinder(self._cursor, (END,)).advance(output.text)

    def _reasoning(self, sink: Sink) -> Scan[None]:
        if self._reasoned:
            sink("\n")
        self._reasoned = True
        yield from ReasoningReader(self._cursor, END, self._constrained).read(sink)

    def _header(self) -> Scan[Header]:
        """Reads a header, or as much of one as there is."""
        cursor, header, start = self._cursor, Header(), self._cursor.mark()
        while not (yield from cursor.accept(MESSAGE)):
            mark = cursor.mark()
            if (yield from cursor.accept(CHANNEL)):
                header.channel = yield from self._word()
            elif (yield from cursor.accept(_TO)):
                header.recipient = yield from self._word()
            elif (yield from cursor.accept(START)) or (yield from cursor.accept(CONSTRAIN)):
                yield from self._word()  # the role, or the type of the content
            elif mark == start or not ((yield from self._word()) and (yield from cursor.sees(MESSAGE, CHANNEL, _TO))):
                cursor.rewind(mark)
                break
        return header

    def _word(self) -> Scan[str]:
        yield from self._cursor.run(SPACES)
        return (yield from self._cursor.run(NAME))
