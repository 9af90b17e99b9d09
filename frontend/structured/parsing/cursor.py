"""The scanners that the parsers of all formats share.

Each scanner is a generator, which yields when it has to wait for more text. So a parser reads as if it had the whole
text, and its result cannot depend on where the pieces are cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Scan: TypeAlias = Generator[None, None, _Result]
"""A scanner: it yields while it waits for text, and returns its result."""
Sink: TypeAlias = Callable[[str], None]

SPACES = re.compile(r"\s*")
SCALAR = re.compile(r"[\w.+-]*")
HEX = re.compile(r"[0-9a-fA-F]*")

_WORD = re.compile(r"<[^<>\s]*>|\[[A-Z_]+\]|\]|\S+")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')  # `<` and a backtick begin the markers that follow JSON
_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x20)}


@functools.cache
def words(phrase: str) -> list[str]:
    """Splits a format's fixed text into the parts between which a model may write any whitespace, or none."""
    return _WORD.findall(phrase)


@functools.cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """A regex that matches a marker, as group 1, or else the start of a marker at the end of the text."""
    starts = [re.escape(marker[:length]) for marker in markers for length in range(len(marker))]
    return re.compile(rf"({'|'.join(map(re.escape, markers)) or '(?!)'})|(?:{'|'.join(starts)})\Z")


class Cursor:
    """A position in a text that is still arriving. To take text is to consume it, and move the position past it."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        self._counted = [0]  # for each mark up to the last that `offset` saw, the characters before it

    @property
    def offset(self) -> int:
        """How many characters have been taken. They are counted on demand, so that other callers pay nothing."""
        for text in self._taken[len(self._counted) - 1 :]:
            self._counted.append(self._counted[-1] + len(text))
        return self._counted[-1]

    def feed(self, piece: str) -> None:
        """Appends newly arrived text."""
        self._text, self._at = self._text[self._at :] + piece, 0

    def take(self, chars: int) -> str:
        """Takes up to `chars` characters of the text that has arrived."""
        self._taken.append(text := self._text[self._at : self._at + chars])
        self._at += len(text)
        return text

    def mark(self) -> int:
        """The current position, for `since` and `rewind`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        """The text that has been taken since a mark."""
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> int:
        """Goes back to a mark, and returns by how many characters."""
        back = self.since(mark)
        del self._taken[mark:], self._counted[mark + 1 :]
        if len(back) <= self._at:
            self._at -= len(back)
        else:
            self._text, self._at = back + self._text[self._at :], 0
        return len(back)

    def peek(self) -> Scan[str]:
        """Returns the next character without taking it, or "" at the end of the text."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def run(self, characters: re.Pattern[str]) -> Scan[str]:
        """Takes all that a pattern of the form `[…]*` matches."""
        pieces = []
        while (yield from self.peek()) and (piece := self._take_run(characters)):
            pieces.append(piece)
        return "".join(pieces)

    def literal(self, text: str) -> Scan[bool]:
        """Takes `text`, if it comes next."""
        while (ahead := self._text[self._at : self._at + len(text)]) != text:
            if self.ended or not text.startswith(ahead):
                return False
            yield
        self.take(len(text))
        return True

    def accept(self, phrase: str) -> Scan[bool]:
        """Takes the words of `phrase`, each with the whitespace before it, or else takes nothing."""
        mark = self.mark()
        for word in words(phrase):
            yield from self.run(SPACES)
            if not (yield from self.literal(word)):
                self.rewind(mark)
                return False
        return True

    def sees(self, *phrases: str) -> Scan[bool]:
        """Whether one of the phrases comes next."""
        mark = self.mark()
        for phrase in phrases:
            if (yield from self.accept(phrase)):
                self.rewind(mark)
                return True
        return False

    def ends_within(self, *phrases: str) -> bool:
        """Whether the text has ended with no more than the start of one of the phrases."""
        return self.ended and any(phrase.startswith(self._text[self._at :].lstrip()) for phrase in phrases)

    def skip(self, phrase: str) -> Scan[None]:
        """Takes whichever words of `phrase` are there, even one that the end of the text cuts short."""
        for word in words(phrase):
            if not (yield from self.accept(word)) and self.ends_within(word):
                self.take(len(self._text))

    def until(self, markers: tuple[str, ...], sink: Sink) -> Scan[str | None]:
        """Passes the text before the first marker to `sink`. Returns that marker untaken, or None at the end."""
        finder = _finder(markers)
        while True:
            found = finder.search(self._text, self._at)
            assert found  # the empty text is the start of any marker
            end = found.end() if self.ended and found[1] is None else found.start()
            if end > self._at:
                sink(self.take(end - self._at))
            if self.ended or found[1] is not None:
                return found[1]
            yield

    def piece(self, markers: tuple[str, ...]) -> Scan[str]:
        """Takes whatever text has arrived before the first marker. Returns "" only at a marker or the end."""
        pieces: list[str] = []
        for _ in self.until(markers, pieces.append):
            if pieces:
                break
            yield
        return "".join(pieces)

    def json(self, sink: Sink) -> Scan[None]:
        """Passes one JSON value to `sink`, or as much as could be one. It checks only quotes and brackets."""
        depth = 0
        while char := (yield from self.peek()):
            if char == '"':
                yield from self._string(sink)
            elif char in "{[" or (depth and char in "}]"):
                depth += 1 if char in "{[" else -1
                sink(self.take(1))
            elif not depth:
                sink((yield from self.run(SCALAR)))
            elif text := self._take_run(_BETWEEN_STRINGS):
                sink(text)
            else:
                return
            if not depth:
                return

    def _string(self, sink: Sink) -> Scan[None]:
        """Passes a JSON string to `sink`, repairing its escapes."""
        sink(self.take(1))
        while char := (yield from self.peek()):
            if char == '"':
                sink(self.take(1))
                return
            if char == "\\":
                sink((yield from self.escape()))
            else:  # models write line breaks into strings, where JSON has to escape them
                sink(self._take_run(_IN_STRING).translate(_ESCAPES))

    def escape(self) -> Scan[str]:
        """Takes an escape in a string, and returns it as valid JSON.

        Models write escapes that JSON lacks. The backslash is dropped before an apostrophe, and elsewhere is kept as
        text.
        """
        self.take(1)
        char = yield from self.peek()
        if char in '"\\/bfnrt':
            return "\\" + self.take(1)
        if char == "u":
            code = self.take(1) + (yield from self.run(HEX))
            return ("\\" if len(code) > 4 else "\\\\") + code
        return "" if char == "'" else "\\\\"

    def _take_run(self, characters: re.Pattern[str]) -> str:
        found = characters.match(self._text, self._at)
        return self.take(len(found[0])) if found else ""
