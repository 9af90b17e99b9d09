"""Turns tokens into text as they come, at a cost per token that does not grow with the sequence."""

import codecs
from collections.abc import Sequence

from .tokenizer import Tokenizer


class Detokenizer:
    """Lets out each character with the token that completes it. Bytes that make no character become U+FFFD."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        after: Sequence[int] = (),
        skip_special_tokens: bool = True,
        kept: frozenset[int] = frozenset(),
    ) -> None:
        """`after` are the tokens that come before, such as the prompt. `kept` are special, but never skipped."""
        self._kept = kept
        self._spell = tokenizer.spell
        self._skipped = tokenizer.special if skip_special_tokens else frozenset()
        self._opening = self._skipped.issuperset(after)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        if token in self._skipped and token not in self._kept:
            return ""
        spelling = self._spell(token, self._opening)
        self._opening = False
        return self._utf8.decode(spelling.utf8)

    def flush(self) -> str:
        """What is left of a character that was cut short."""
        return self._utf8.decode(b"", final=True)
