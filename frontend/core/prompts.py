"""Prompts and inputs as clients send them, in any dialect: their shapes and their limits."""

from collections.abc import Collection
from typing import Annotated, TypeAlias, cast

from msgspec import Meta

from .errors import InvalidRequest

MAX_CHOICES = 2048
"""The most choices in one request: its number of prompts times `n`."""

MAX_TEXT_CHARS = 4 * 2**20
"""The longest text that is tokenized, about a million tokens. Tokenizing takes a hundred times its size in memory."""

OneOrMore: TypeAlias = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
"""One prompt or several: a string, strings, token ids, or lists of ids."""


def listed(given: OneOrMore, field: str) -> list[str | list[int]]:
    """Normalizes a field that holds one prompt or several into a list of prompts, each a text or token ids."""
    if isinstance(given, str):
        return [given]
    if len(kinds := set(map(type, given))) > 1:
        raise InvalidRequest(f"`{field}` must hold only strings, only token ids, or only lists of ids.", field)
    return cast(list[str | list[int]], [given] if kinds == {int} else given)


def check_choices(prompts: int, n: int) -> None:
    """Refuses a request for too many choices. A dialect that takes several prompts calls it before any work on them."""
    if (choices := prompts * n) > MAX_CHOICES:
        raise InvalidRequest(f"`prompt` and `n` ask for {choices} choices; the limit is {MAX_CHOICES}.", "prompt")


def check_chars(chars: int, field: str) -> None:
    """Refuses a text that is too long to tokenize."""
    if chars > MAX_TEXT_CHARS:
        raise InvalidRequest(f"`{field}` has {chars} characters; the limit is {MAX_TEXT_CHARS}.", field)


def check_ids(tokens: Collection[int], vocab_size: int, field: str, advice: str = "") -> None:
    """Refuses token ids that are outside the vocabulary. `advice` is appended to the error's message."""
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise InvalidRequest(
                f"`{field}` holds the token id {token}, but the vocabulary's size is {vocab_size}: "
                f"ids run from 0 to {vocab_size - 1}.{advice}",
                field,
            )
