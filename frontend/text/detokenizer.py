"""Turns tokens into text as they come, at a cost per token that does not grow with the sequence.

This takes the place of the library's `DecodeStream`, so that a character leaves with the token that completes it, and
usage ends exactly at a stop string.
"""

import codecs
from collections.abc import Sequence

from .tokenizer import Tokenizer


class Detokenizer:
    """Decodes one sequence, emitting each character with the token that completes it. Invalid bytes become U+FFFD."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        after: Sequence[int] = (),
        skip_special_tokens: bool = True,
        kept: frozenset[int] = frozenset(),
    ) -> None:
        """`after` is the preceding tokens, such as the prompt. `kept` is special tokens that are never skipped."""
        self._kept = kept
        self._decode_token = tokenizer.decode_token
        self._utf8 = tokenizer.utf8
        self._skipped = tokenizer.special if skip_special_tokens else frozenset()
        self._opening = self._skipped.issuperset(after)  # no text yet, so SentencePiece drops a leading space
        self._partial = b""  # the bytes of an incomplete character

    def push(self, token: int) -> str:
        """Takes the next token, and returns the text that it completes."""
        if token in self._skipped and token not in self._kept:
            return ""
        if self._opening or token >= len(self._utf8):  # a model may have more ids than its tokenizer has tokens
            utf8, self._opening = self._partial + self._decode_token(token, self._opening).utf8, False
        else:
            utf8 = self._partial + self._utf8[token]
        text, used = codecs.utf_8_decode(utf8, "replace")
        self._partial = utf8[used:]
        return text

    def flush(self) -> str:
        """Returns U+FFFD if the sequence has ended inside a character, and otherwise ""."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
