"""Prompts and inputs as clients send them, in any dialect: their shapes and their limits."""

from collections.abc import Collection
from typing import Annotated, TypeAlias, cast

from msgspec import Meta

from .errors import InvalidRequest

MAX_CHOICES = 2048
"""Prompts x n."""

MAX_TEXT_CHARS = 4 * 2**20
"""In a text that is tokenized whole, which takes a hundred times its size in memory. About a million tokens."""

OneOrMore: TypeAlias = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
"""A string, strings, token ids, or lists of ids."""


def listed(given: OneOrMore, field: str) -> list[str | list[int]]:
    """Each prompt, as its text or its ids."""
    if isinstance(given, str):
        return [given]
    if len(kinds := set(map(type, given))) > 1:
        raise InvalidRequest(f"`{field}` must hold only strings, only token ids, or only lists of ids.", field)
    return cast(list[str | list[int]], [given] if kinds == {int} else given)


def check_choices(prompts: int, n: int) -> None:
    """For a dialect that takes several prompts, before it does any work on them."""
    if (choices := prompts * n) > MAX_CHOICES:
        raise InvalidRequest(f"`prompt` and `n` ask for {choices} choices; the limit is {MAX_CHOICES}.", "prompt")


def check_chars(chars: int, field: str) -> None:
    if chars > MAX_TEXT_CHARS:
        raise InvalidRequest(f"`{field}` has {chars} characters; the limit is {MAX_TEXT_CHARS}.", field)


def check_ids(tokens: Collection[int], vocab_size: int, field: str, advice: str = "") -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise InvalidRequest(
                f"`{field}` holds the token id {token}, but the vocabulary's size is {vocab_size}: "
                f"ids run from 0 to {vocab_size - 1}.{advice}",
                field,
            )
