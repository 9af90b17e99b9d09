"""Marks that hold the places of images in a message's text, so that a conversation can be reshaped as plain text.

A mark is a random number, which no client can guess, followed by the image's index. It is all digits, which pass
unchanged through a template's filters.
"""

import re
import secrets
from collections.abc import Iterable, Iterator

_SECRET = str(10**15 + secrets.randbelow(9 * 10**15))

MARK = re.compile(rf"{_SECRET}(?P<number>\d{{7}})")


def image_mark(number: int) -> str:
    return f"{_SECRET}{number:07}"


def has_mark(text: str) -> bool:
    return _SECRET in text


def join_parts(parts: Iterable[str]) -> str:
    """Joins the parts of a message's content, with a newline between two texts and nothing beside an image."""
    joined: list[str] = []
    for part in parts:
        if joined and not (MARK.fullmatch(joined[-1]) or MARK.fullmatch(part)):
            joined.append("\n")
        joined.append(part)
    return "".join(joined)


def content_parts(text: str) -> Iterator[dict[str, str]]:
    """A text as the parts that templates take. Each mark stays, in a part of its own straight after its image's."""
    for index, piece in enumerate(MARK.split(text)):
        if index % 2:
            yield from ({"type": "image"}, {"type": "text", "text": image_mark(int(piece))})
        elif piece:
            yield {"type": "text", "text": piece}
