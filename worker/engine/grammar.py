"""Holds a sequence's output to its grammar, with llguidance, and to its other restrictions."""

import copy
import functools
import logging
import threading
from collections import deque
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from tokenizers import decoders

from ...protocol.generation import Generate
from ...protocol.tokenizer import read_tokenizer
from .restrictions import Allowed, Restrictor

log = logging.getLogger(__name__)

_LIMITS = LLParserLimits(verbose_errors=False)  # or a message has the parser's state and the whole grammar
_executor = functools.cache(LLExecutor)  # its threads start with the first grammar

SHARED_CHARS = 4096
"""The choices of a request share the compiled form of a grammar of this size or more.

They then share its lexer, so they take turns at their masks and reach its limits together. A smaller grammar costs
little to compile for each choice.
"""


class GrammarError(Exception):
    """A request's grammar cannot be used. The message is for the client."""


class _Compiled:
    """A request's grammar and its looser ones, compiled when a choice first needs them. Any thread may use it."""

    def __init__(self, grammars: list[str | None], tokenizer: LLTokenizer) -> None:
        self._grammars = grammars
        self._tokenizer = tokenizer
        self._matchers: list[LLMatcher | None] = []
        self._lock = threading.Lock()

    def matchers(self) -> list[LLMatcher | None]:
        """A matcher at the start of each grammar. These copies take next to no time or memory."""
        with self._lock:
            self._matchers = self._matchers or [
                None if each is None else LLMatcher(self._tokenizer, each, log_level=0, limits=_LIMITS)
                for each in self._grammars
            ]
            return [each and each.deep_copy() for each in self._matchers]


class GrammarCompiler:
    """Compiles requests' grammars for one model's tokenizer."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        """Holds the GIL for up to a second, so call it before the worker is ready."""
        self._tokenizer: LLTokenizer | None = None
        self._vocab_size = vocab_size
        # By the `id` of the grammar's text. One request's choices have the same object, and no other request has it.
        self._in_use: WeakValueDictionary[int, _Compiled] = WeakValueDictionary()
        self._lock = threading.Lock()
        backend = read_tokenizer(folder).backend
        if isinstance(backend.decoder, decoders.Metaspace):  # llguidance knows it only as Llama's files write it
            space = decoders.Replace(backend.decoder.replacement, " ")
            backend.decoder = decoders.Sequence([space, decoders.ByteFallback(), decoders.Fuse()])
        try:
            self._tokenizer = LLTokenizer(backend.to_str())
        except ValueError as error:
            self._refusal = f"This model's tokenizer cannot be used with grammars, schemas or forced tools: {error}."
            log.warning("%s Requests that need one are refused.", self._refusal)

    def compile(self, request: Generate) -> "GrammarMatcher":
        """The request's grammar and restrictions, after the tokens generated so far. Slow, but it releases the GIL."""
        restrictions = request.restrictions
        if self._tokenizer is None and restrictions and restrictions.thinking:
            raise GrammarError(f"{self._refusal} A thinking budget needs the same.")
        return GrammarMatcher(
            None if request.grammar is None else self._parser(request.grammar, request),
            Restrictor(restrictions, request.generated, self._vocab_size, self._decode) if restrictions else None,
        )

    def _parser(self, grammar: str, request: Generate) -> "_Parser":
        if self._tokenizer is None:
            raise GrammarError(self._refusal)
        compiled = _Compiled([grammar, *request.looser_grammars], self._tokenizer)
        if len(grammar) >= SHARED_CHARS:
            with self._lock:
                compiled = self._in_use.setdefault(id(grammar), compiled)
        parser = _Parser(compiled, request, self._tokenizer, self._vocab_size)
        if parser.matcher and parser.matcher.is_error():
            raise GrammarError(_describe_error(parser.matcher))
        return parser

    def _decode(self, tokens: list[int]) -> str:
        assert self._tokenizer is not None
        return self._tokenizer.decode_str(tokens)


class _Parser:
    """One sequence's place in its grammar or, once that has failed, in the next of its looser ones that has not.

    The request says which tokens end the output. They overrule those that llguidance infers from the tokenizer.
    """

    def __init__(self, compiled: _Compiled, request: Generate, tokenizer: LLTokenizer, vocab_size: int) -> None:
        self._compiled = compiled  # kept, so that the request's later choices find it
        self._looser = deque(compiled.matchers())
        self.matcher = self._looser.popleft()  # None once any token is allowed
        self.mask = b""  # llguidance's own; `fill_bitmasks` renews it after each token
        self.mask_bits = tokenizer.vocab_size
        self._vocab_size = vocab_size
        self._eos_tokens = [token for token in request.stopping.eos_tokens if token < vocab_size]
        self._inferred_eos = tokenizer.eos_tokens
        self._request_id = request.request_id
        self._generated: list[int] = []
        self._resume(request.generated)

    def allowed(self) -> Allowed | None:
        """The tokens that may come next, where None is all. If the grammar has none, it gives way to a looser one."""
        while self.matcher:
            mask = np.frombuffer(self.mask, np.uint8)
            bits = np.unpackbits(mask, count=max(self._vocab_size, 8 * len(mask)), bitorder="little")
            bits[self._inferred_eos] = False
            bits[self._eos_tokens] = self.matcher.is_accepting()
            allowed = bits[: self._vocab_size].view(np.bool_)
            if not self._looser or (allowed.any() and not self.matcher.is_error()):
                return allowed
            self._loosen()
        return None

    def accept_token(self, token: int) -> bool:
        if self.matcher is None:
            return True
        if token in self._eos_tokens:
            return self.matcher.is_accepting()
        if token in self._inferred_eos:
            return False
        self._generated.append(token)
        return self.matcher.consume_token(token) or bool(self._looser)  # if it failed, `allowed` moves on

    def pass_mask(self) -> None:
        """Stands for the mask between two tokens that one step has sampled. `_resume` says why it may be needed."""
        if self._looser:
            self._compute_mask()
            self.allowed()

    def fork(self) -> "_Parser":
        """A copy to try draft tokens on, which never gives way to a looser grammar.

        llguidance can roll tokens back, but not an error, and not what their masks have left in its caches. Either
        would let a rejected draft change the answer.
        """
        fork = copy.copy(self)
        fork.matcher, fork._looser, fork._generated = self.matcher and self.matcher.deep_copy(), deque(), []
        return fork

    def try_token(self, token: int) -> bool:
        """Advances a fork over a token, and computes the next mask. Returns False if the grammar ends or fails."""
        if token in self._eos_tokens or not self.accept_token(token):
            return False
        self._compute_mask()
        return not (self.matcher and self.matcher.is_error())

    def _resume(self, generated: list[int]) -> None:
        """Advances over the tokens of earlier attempts, and computes the next mask, which builds much of the lexer.

        Whether a mask is too costly depends on what the masks before it have left in llguidance's caches. So while
        there is a looser grammar, each mask is computed again, and it takes over at the same token on every worker.
        """
        rest = deque(generated)
        while rest and self._looser:
            self._compute_mask()
            self.allowed()
            self.accept_token(rest.popleft())
        if self.matcher:
            self.matcher.consume_tokens(list(rest))
        self._compute_mask()
        self.allowed()

    def _compute_mask(self) -> None:
        if self.matcher:
            self.mask = self.matcher.compute_bitmask()

    def _loosen(self) -> None:
        self.matcher = self._looser.popleft()
        log.warning(
            "A schema that is not strict has a dead end, or is too costly, after %d tokens. The answer goes on %s.",
            len(self._generated),
            "under a looser grammar" if self.matcher else "with no grammar",
            extra={"request_id": self._request_id},
        )
        if self.matcher:
            self.matcher.consume_tokens(self._generated)
        self._compute_mask()


class GrammarMatcher:
    """Makes one sequence's token bitmasks, from its grammar, its restrictions or both."""

    def __init__(self, parser: _Parser | None, restrictor: Restrictor | None) -> None:
        self.parser = parser
        self._restrictor = restrictor
        self._all_banned = False  # the restrictions have left none of the tokens that could come next

    @property
    def dormant(self) -> bool:
        """Whether no mask is needed for now. `accept_token` must still be given every token."""
        return not (self.parser and self.parser.matcher) and (self._restrictor is None or self._restrictor.dormant)

    @property
    def error(self) -> str:
        """Why `accept_token` has failed, in words for the client."""
        if self.parser and self.parser.matcher and not self._all_banned:
            return _describe_error(self.parser.matcher)
        return "`allowed_token_ids` and `bad_words` leave no token that can continue the answer. Allow more."

    def bitmask(self) -> bytes | None:
        """A bit for each of the model's tokens, lowest first, which is set if that token may come next. None is all."""
        allowed = grammatical = self.parser.allowed() if self.parser else None
        if self._restrictor and (allowed := self._restrictor.narrow(grammatical)) is not None:
            self._all_banned = not allowed.any() and (grammatical is None or bool(grammatical.any()))
        return None if allowed is None else np.packbits(allowed, bitorder="little").tobytes()

    def accept_token(self, token: int) -> bool:
        """Advances over a token. Returns False at a dead end, or if the grammar has proved too costly to follow."""
        if self._restrictor:
            self._restrictor.generated.append(token)
        return not self._all_banned and (self.parser is None or self.parser.accept_token(token))

    def accept_tokens(self, tokens: list[int]) -> bool:
        """`accept_token` for each of the tokens that one step has sampled."""
        for token in tokens[:-1]:
            if not self.accept_token(token):
                return False
            if self.parser:
                self.parser.pass_mask()
        return self.accept_token(tokens[-1])

    def bitmasks_after(self, bitmask: bytes | None, drafts: list[int]) -> list[bytes | None]:
        """The mask after each draft token, up to one that is not allowed or leads nowhere. Nothing here changes.

        `bitmask` is the present mask.
        """
        ahead = GrammarMatcher(self.parser and self.parser.fork(), self._restrictor and self._restrictor.fork())
        bitmasks = []
        for token in drafts:
            if bitmask is not None and not bitmask[token // 8] >> token % 8 & 1:
                break
            if ahead._restrictor:
                ahead._restrictor.generated.append(token)
            if ahead.parser and not ahead.parser.try_token(token):
                break
            if (bitmask := ahead.bitmask()) is not None and not bitmask.strip(b"\0"):
                break
            bitmasks.append(bitmask)
        return bitmasks


def fill_bitmasks(grammars: list[GrammarMatcher]) -> None:
    """Computes the next mask of each of a step's grammars, in parallel."""
    parsers = {each.parser: each.parser.matcher for each in grammars if each.parser and each.parser.matcher}
    if parsers:
        masks = allocate_token_bitmask(len(parsers), next(iter(parsers)).mask_bits)
        fill_next_token_bitmask_par(_executor(), [(each, row) for row, each in enumerate(parsers.values())], masks)
        for parser, mask in zip(parsers, masks, strict=True):
            parser.mask = mask.tobytes()


def _describe_error(matcher: LLMatcher) -> str:
    cause = matcher.get_error().removesuffix("<non-verbose/>").strip()
    if cause in ("", "NoExtensionBias"):
        cause = "no token can continue the answer. Look for a rule or a required property that never ends."
    return f"The grammar or schema cannot be used: {cause}"
