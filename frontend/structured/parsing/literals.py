"""Reads values that a model writes much as JSON, but in Python's or Gemma's way, and streams them as JSON.

One reader takes every spelling, even mixed within a value, since models mix them.
"""

import ast
import contextlib
import json
import math
import re
import sys
from typing import Any

from msgspec import Struct

from .cursor import HEX, SCALAR, SPACES, Cursor, Scan, Sink

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
GEMMA_QUOTE = '<|"|>'

_KEY = re.compile(r"""[^\n:=,{}\[\]()<>"'`]*""")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MAX_NUMBER_CHARS = 64
_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_HEX_DIGITS = {"x": 2, "U": 8}  # of the escapes that Python has and JSON lacks


class Brackets(Struct, frozen=True):
    """How a sequence or a mapping is written."""

    opening: str
    closing: str
    assign: str | None = None  # what stands between a key and its value; None in a sequence


_NESTED = {each.opening: each for each in (Brackets("{", "}", ":"), Brackets("[", "]"), Brackets("(", ")"))}


class Notation(Struct, frozen=True):
    """How a model writes a call's arguments as a list of bare keys with their values."""

    brackets: Brackets
    comma: str
    quote: str | None = None  # strings are raw text between two of these, and all keys are bare; None for Python's way
    unpack: str = ""  # after the opening bracket, it lets one mapping stand for all the arguments

    def write(self, arguments: dict[str, Any]) -> str:
        """Writes a call's arguments as a model would."""
        members = (f"{key}{self.brackets.assign}{self.write_value(value)}" for key, value in arguments.items())
        if all(map(is_bare_key, arguments)):
            return self.brackets.opening + self.comma.join(members) + self.brackets.closing
        before, after = self.around_json
        return before + json.dumps(arguments, ensure_ascii=False) + after

    def write_value(self, value: Any) -> str:
        """Writes one argument's value as a model would."""
        match value:
            case None | bool() if self.quote is None:
                return str(value)
            case str() if self.quote and self.quote not in value:
                return self.quote + value + self.quote
            case list() if self.quote:
                return f"[{self.comma.join(map(self.write_value, value))}]"
            case dict() if self.quote:
                return self.write(value)
        return json.dumps(value, ensure_ascii=False)

    @property
    def around_json(self) -> tuple[str, str]:
        """The texts before and after arguments that are written as one JSON object."""
        return (self.brackets.opening + self.unpack, self.brackets.closing) if self.unpack else ("", "")


PYTHON = Notation(Brackets("(", ")", "="), ", ", unpack="**")
GEMMA = Notation(_NESTED["{"], ",", quote=GEMMA_QUOTE)


def is_bare_key(key: str) -> bool:
    """Whether a key is read back as it is when it is written with no quotes."""
    return bool(key) and key == key.strip() and not key.startswith("*") and _KEY.fullmatch(key) is not None


def arguments_follow(cursor: Cursor, notation: Notation) -> Scan[bool]:
    """Whether the start of a call's arguments comes next: the opening bracket, and then a key or the closing one."""
    brackets, mark = notation.brackets, cursor.mark()
    follow = (yield from cursor.literal(brackets.opening)) and (
        (yield from cursor.sees(brackets.closing, *filter(None, [notation.unpack])))
        or (yield from _key(cursor, brackets, lambda _: None))
    )
    cursor.rewind(mark)
    return follow


def read_arguments(cursor: Cursor, write: Sink, notation: Notation) -> Scan[bool]:
    """Passes the arguments that `arguments_follow` has seen to `write` as JSON. Returns whether they were whole."""
    brackets = notation.brackets
    if notation.unpack and (yield from cursor.accept(f"{brackets.opening} {notation.unpack}")):
        return (yield from read_value(cursor, write)) and (yield from cursor.accept(brackets.closing))
    return (yield from read_value(cursor, write, brackets))


def read_value(cursor: Cursor, write: Sink, outer: Brackets | None = None) -> Scan[bool]:
    """Passes one value to `write` as JSON, and returns whether it was whole. If not, it stops where the fault is.

    `outer` is the value's own brackets, if they do not mean what they mean in Python.
    """
    stack: list[Brackets] = []  # not recursion, so that neither depth nor resuming costs more
    while True:
        yield from cursor.run(SPACES)
        brackets, outer = outer or _NESTED.get((yield from cursor.peek())), None
        if brackets:
            cursor.take(1)
            write("{" if brackets.assign else "[")
            stack.append(brackets)
        elif not ((yield from _string(cursor, write)) or (yield from _scalar(cursor, write))):
            return False
        comma = ""
        if not brackets or (yield from cursor.sees(brackets.closing)):
            if not (yield from _close(cursor, write, stack)):
                return not stack
            comma = ", "
        write(comma)
        if stack[-1].assign and not (yield from _key(cursor, stack[-1], write)):
            return False


def to_json(text: str) -> str | None:
    """Converts a text that is one whole value to JSON, or returns None."""
    cursor, pieces = Cursor(), list[str]()
    cursor.feed(text)
    cursor.ended = True

    def whole() -> Scan[None]:
        if not (yield from read_value(cursor, pieces.append)) or cursor.take(len(text)).strip():
            pieces.clear()

    next(whole(), None)
    return "".join(pieces) or None


def _close(cursor: Cursor, write: Sink, stack: list[Brackets]) -> Scan[bool]:
    """Reads the closing brackets that follow a value, and returns whether a comma then announces another value."""
    while stack:
        comma = yield from cursor.accept(",")
        if not (yield from cursor.accept(stack[-1].closing)):
            return comma
        write("}" if stack.pop().assign else "]")
    return False


def _key(cursor: Cursor, brackets: Brackets, write: Sink) -> Scan[bool]:
    """Reads a key, quoted or bare, and the sign after it. Returns whether there was one, or else takes nothing."""
    mark, pieces = cursor.mark(), list[str]()
    yield from cursor.run(SPACES)
    if not (yield from _string(cursor, pieces.append)) and (bare := (yield from cursor.run(_KEY)).strip()):
        pieces.append(json.dumps(bare, ensure_ascii=False))
    if pieces and (yield from cursor.accept(brackets.assign or "")):
        write("".join(pieces) + ": ")
        return True
    cursor.rewind(mark)
    return False


def _scalar(cursor: Cursor, write: Sink) -> Scan[bool]:
    """Reads a number, a boolean or null. Returns whether there was one, and otherwise takes nothing."""
    mark = cursor.mark()
    word = yield from cursor.run(SCALAR)
    if not _JSON_SCALAR.fullmatch(word := PYTHON_WORDS.get(word, word)) and not (word := _python_number(word)):
        cursor.rewind(mark)
        return False
    write(word)
    return True


def _python_number(word: str) -> str:
    """The JSON for a number that only Python would write so, such as `1_000` or `.5`. For any other word, ""."""
    with contextlib.suppress(ValueError, SyntaxError):
        number = ast.literal_eval(word) if len(word) <= _MAX_NUMBER_CHARS else None
        if isinstance(number, int | float) and not isinstance(number, bool) and math.isfinite(number):
            return repr(number)
    return ""


def _string(cursor: Cursor, write: Sink) -> Scan[bool]:
    """Reads a string in any of the quotes, and returns whether one began. One that is cut off is left open."""
    for quote in _QUOTES:
        if (yield from cursor.literal(quote)):
            break
    else:
        return False

    def text(piece: str) -> None:
        write(json.dumps(piece, ensure_ascii=False)[1:-1])

    write('"')
    ends = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while (end := (yield from cursor.until(ends, text))) == "\\":
        write((yield from _escape(cursor)))
    if end:
        cursor.take(len(end))
        write('"')
    return True


def _escape(cursor: Cursor) -> Scan[str]:
    """Takes an escape in a Python or JSON string, and returns it as valid JSON."""
    if (yield from cursor.literal("\\\n")):
        return ""
    for letter, digits in _HEX_DIGITS.items():
        if (yield from cursor.literal("\\" + letter)):
            run = yield from cursor.run(HEX)
            if len(run) < digits or (code := int(run[:digits], 16)) > sys.maxunicode:
                return f"\\\\{letter}{run}"
            return json.dumps(chr(code))[1:-1] + run[digits:]
    return (yield from cursor.escape())
