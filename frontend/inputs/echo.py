"""Turns a prompt's tokens back into text, for a request that asks to be shown its prompt."""

from array import array
from collections.abc import Sequence

from msgspec import Struct

from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer


class Echo(Struct, frozen=True):
    """A prompt as `echo` puts it before the answer."""

    text: str
    offsets: Sequence[int]  # where each token starts in the text, in characters


def echo(tokens: list[int], added_bos: int, tokenizer: Tokenizer) -> Echo:
    """The first `added_bos` tokens are the server's own. They have offsets, but no text."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    pieces, offsets, chars = [], array("I"), 0
    for index, token in enumerate(tokens):
        offsets.append(chars)
        pieces.append(detokenizer.push(token) if index >= added_bos else "")
        chars += len(pieces[-1])
    return Echo("".join(pieces) + detokenizer.flush(), offsets)
