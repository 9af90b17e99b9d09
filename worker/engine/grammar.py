"""Holds a sequence's output to a grammar, with llguidance."""

import logging
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import decoders

from ...protocol.generation import Generate
from ...protocol.tokenizer import read_tokenizer

log = logging.getLogger(__name__)

_LIMITS = LLParserLimits(verbose_errors=False)  # or a message has the parser's state and the whole grammar


class GrammarError(Exception):
    """The message is for the client."""


class Grammars:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        """Holds the GIL for up to a second, so it is made before the worker is ready."""
        self._tokenizer: LLTokenizer | None = None
        self._vocab_size = vocab_size
        backend = read_tokenizer(folder).backend
        if isinstance(backend.decoder, decoders.Metaspace):  # llguidance knows it only in Llama's spelling
            space = decoders.Replace(backend.decoder.replacement, " ")
            backend.decoder = decoders.Sequence([space, decoders.ByteFallback(), decoders.Fuse()])
        try:
            self._tokenizer = LLTokenizer(backend.to_str())
        except ValueError as error:
            self._lack = f"This model's tokenizer cannot be used with grammars, schemas or forced tools: {error}."
            log.warning("%s Requests that need one are refused.", self._lack)

    def compile(self, request: Generate) -> "Constraint":
        """The state after the tokens generated so far. It is slow, but releases the GIL."""
        if self._tokenizer is None:
            raise GrammarError(self._lack)
        matcher = LLMatcher(self._tokenizer, request.grammar or "", log_level=0, limits=_LIMITS)
        matcher.consume_tokens(request.generated)
        matcher.compute_bitmask()  # the first one builds much of the lexer
        if matcher.is_error():
            raise GrammarError(_fault(matcher))
        endings = [token for token in request.stopping.eos_tokens if token < self._vocab_size]
        return Constraint(matcher, self._vocab_size, endings, self._tokenizer.eos_tokens)


class Constraint:
    """The request says which tokens end the output, so llguidance's own guess at those is overruled."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, endings: list[int], guessed: list[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._endings = endings
        self._guessed = guessed

    @property
    def fault(self) -> str:
        """Why `advance` has failed."""
        return _fault(self._matcher)

    def allowed(self) -> bytes:
        """A bit for each token, lowest first."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        bits = np.unpackbits(mask, count=max(self._vocab_size, 8 * len(mask)), bitorder="little")
        bits[self._guessed] = False
        bits[self._endings] = self._matcher.is_accepting()
        return np.packbits(bits[: self._vocab_size], bitorder="little").tobytes()

    def advance(self, token: int) -> bool:
        """False if the grammar has proved too costly to follow, or has run into a dead end."""
        if token in self._endings:
            return self._matcher.is_accepting()
        return token not in self._guessed and self._matcher.consume_token(token)


def _fault(matcher: LLMatcher) -> str:
    cause = matcher.get_error().removesuffix("<non-verbose/>").strip()
    if cause in ("", "NoExtensionBias"):
        cause = "no token can continue the answer. Look for a rule or a required property that never ends."
    return f"The grammar or schema cannot be used: {cause}"
