"""The scanners that all formats share. Each is a generator, which yields when it has to wait for more text.

So a parser reads as if it had the whole text, and its result cannot depend on where the pieces are cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Scan: TypeAlias = Generator[None, None, _Result]
Sink: TypeAlias = Callable[[str], None]

SPACES = re.compile(r"\s*")

_WORD = re.compile(r"<[^<>\s]*>|\[[A-Z_]+\]|\S+")
_SCALAR = re.compile(r"[\w.+-]*")
_HEX = re.compile(r"[0-9a-fA-F]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')  # `<` and a backtick begin the markers that follow JSON
_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x20)}


@functools.cache
def words(phrase: str) -> list[str]:
    """The parts of a format's fixed text, between which a model may write any whitespace or none."""
    return _WORD.findall(phrase)


@functools.cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker, as group 1, or else the start of one at the end of the text."""
    starts = [re.escape(marker[:length]) for marker in markers for length in range(len(marker))]
    return re.compile(rf"({'|'.join(map(re.escape, markers)) or '(?!)'})|(?:{'|'.join(starts)})\Z")


class Cursor:
    """A place in a text that is still arriving."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        self._counted = [0]  # for each mark up to the last that `offset` saw, the characters before it

    @property
    def offset(self) -> int:
        """How many characters have been taken. They are counted only here, so that other readers pay nothing."""
        for text in self._taken[len(self._counted) - 1 :]:
            self._counted.append(self._counted[-1] + len(text))
        return self._counted[-1]

    def feed(self, piece: str) -> None:
        self._text, self._at = self._text[self._at :] + piece, 0

    def take(self, chars: int) -> str:
        self._taken.append(text := self._text[self._at : self._at + chars])
        self._at += len(text)
        return text

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> int:
        """Goes back to a mark, and says by how many characters."""
        back = self.since(mark)
        del self._taken[mark:], self._counted[mark + 1 :]
        if len(back) <= self._at:
            self._at -= len(back)
        else:
            self._text, self._at = back + self._text[self._at :], 0
        return len(back)

    def peek(self) -> Scan[str]:
        """The next character, or nothing at the end."""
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
        """Passes on the text before the first marker, which it returns but does not take. None means the end."""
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
        """Takes whatever has come of the text before the first marker. It gives nothing only at a marker or the end."""
        pieces: list[str] = []
        for _ in self.until(markers, pieces.append):
            if pieces:
                break
            yield
        return "".join(pieces)

    def json(self, sink: Sink) -> Scan[None]:
        """Passes on one JSON value, or as much as could be one. It follows quotes and brackets, and checks no more."""
        depth = 0
        while char := (yield from self.peek()):
            if char == '"':
                yield from self._string(sink)
            elif char in "{[" or (depth and char in "}]"):
                depth += 1 if char in "{[" else -1
                sink(self.take(1))
            elif not depth:
                sink((yield from self.run(_SCALAR)))
            elif text := self._take_run(_BETWEEN_STRINGS):
                sink(text)
            else:
                return
            if not depth:
                return

    def _string(self, sink: Sink) -> Scan[None]:
        sink(self.take(1))
        while char := (yield from self.peek()):
            if char == '"':
                sink(self.take(1))
                return
            if char == "\\":
                sink((yield from self._escape()))
            else:  # models write line breaks into strings, where JSON has to escape them
                sink(self._take_run(_IN_STRING).translate(_ESCAPES))

    def _escape(self) -> Scan[str]:
        """Models write escapes that JSON lacks. An apostrophe needs none, and elsewhere the backslash is meant."""
        self.take(1)
        char = yield from self.peek()
        if char in '"\\/bfnrt':
            return "\\" + self.take(1)
        if char == "u":
            code = self.take(1) + (yield from self.run(_HEX))
            return ("\\" if len(code) > 4 else "\\\\") + code
        return "" if char == "'" else "\\\\"

    def _take_run(self, characters: re.Pattern[str]) -> str:
        found = characters.match(self._text, self._at)
        return self.take(len(found[0])) if found else ""
