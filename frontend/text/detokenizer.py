"""Turns tokens into text as they come, at a cost per token that does not grow with the sequence."""

from collections.abc import Sequence

from .tokenizer import Tokenizer

MAX_HELD_TOKENS = 32
"""A run of this many tokens that never ends on a whole character is garbage, and is let go."""


class Detokenizer:
    """Holds back the tokens of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = (), skip_special_tokens: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special if skip_special_tokens else frozenset()
        self._mid_text = not self._skipped.issuperset(after[-MAX_HELD_TOKENS:])
        self._stream = tokenizer.decode_stream(self._mid_text)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        if token in self._skipped or token >= self._tokenizer.size:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # a stray byte has spoilt a run of byte tokens whose start is already out
            return self.flush()
        if text is None:
            return self.flush() if len(self._held) >= MAX_HELD_TOKENS else ""
        self._held.clear()
        self._mid_text = True
        return text

    def flush(self) -> str:
        """Whatever is held, with U+FFFD for the bytes that make no character."""
        if not self._held:
            return ""
        text = self._tokenizer.decode(self._held, self._mid_text)
        self._held.clear()
        self._mid_text = True
        self._stream = self._tokenizer.decode_stream(mid_text=True)
        return text
