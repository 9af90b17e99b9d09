"""Builds the details of a prompt that a request can ask for: its tokens, its text, its tokens' logprobs and its echo.

They are built once for all the prompt's choices. The logprobs stay packed, as they came, until a writer reads them.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from ...protocol.generation import PromptReport, TokenLogprobs
from ..core.events import PromptFacts, RankedToken, ScoredToken
from ..inputs.echo import Echo
from ..inputs.planning import Plan
from ..text.tokenizer import Tokenizer

Item = TypeVar("Item")


class SharedPrompt:
    """Builds one prompt's `PromptFacts` for the first of its choices, and gives the same object to the others."""

    def __init__(self, plan: Plan, index: int, tokenizer: Tokenizer) -> None:
        self._request = plan.request
        self._tokens = plan.worker_requests[index][0].prompt.tokens
        self._text = plan.prompt_texts[index] if plan.prompt_texts else None
        self._echo = plan.echoes[index] if plan.echoes else None
        self._tokenizer = tokenizer
        self._facts: PromptFacts | None = None

    def facts(self, report: PromptReport) -> PromptFacts:
        """Only the first `report` is read. If the prompt is scored, the choice that scores it always reports first."""
        if self._facts is None:
            request, echo, scores = self._request, self._echo, report.logprobs or ()
            tokens, tokenizer, ranked, echoed = self._tokens, self._tokenizer, request.prompt_logprobs, request.logprobs
            self._facts = PromptFacts(
                tokens=tokens if request.report_prompt_tokens else None,
                text=self._text,
                logprobs=None if ranked is None else _Repeatable(lambda: _ranked(tokens, scores, ranked, tokenizer)),
                echo=echo.text if echo else None,
                echoed_tokens=None
                if echo is None or echoed is None
                else _Repeatable(lambda: _scored(tokens, scores, echo, echoed, tokenizer)),
                choices=request.n,
            )
        return self._facts


class _Repeatable(Generic[Item]):
    """Items that are made afresh each time that they are read."""

    def __init__(self, generate: Callable[[], Iterator[Item]]) -> None:
        self._generate = generate

    def __iter__(self) -> Iterator[Item]:
        return self._generate()


def _scored(
    tokens: list[int], scores: Iterable[TokenLogprobs], echo: Echo, alternatives: int, tokenizer: Tokenizer
) -> Iterator[ScoredToken]:
    for token, offset, own in zip(tokens, echo.offsets, itertools.chain([None], scores), strict=True):
        yield ScoredToken.of(
            token, offset, own and TokenLogprobs(own.logprob, own.top[:alternatives]), tokenizer.decode_token
        )


def _ranked(
    tokens: list[int], scores: Iterable[TokenLogprobs], alternatives: int, tokenizer: Tokenizer
) -> Iterator[list[RankedToken]]:
    """Yields each token and then its alternatives. If it is one of them, it has its rank from there, so no two tie."""
    for token, own in zip(tokens[1:], scores, strict=True):
        assert own.rank is not None
        top = {other: (logprob, rank) for rank, (other, logprob) in enumerate(own.top[:alternatives], 1)}
        candidates = {token: (own.logprob, own.rank)} | top
        yield [RankedToken(tokenizer.decode_token(each), *score) for each, score in candidates.items()]
