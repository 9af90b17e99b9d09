"""The request and the response of `/v1/completions`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from ....protocol.generation import MAX_TOP_LOGPROBS
from ...core.aggregator import Answer
from ...core.errors import InvalidRequest, Unsupported
from ...core.events import ContentDelta, ScoredToken, Text
from ...core.prompts import OneOrMore, check_choices, listed
from ...core.ranges import Count
from ...inputs.model import Model, Skill
from ...inputs.request import PromptInput, Request
from ...text.infill import FimPrompt
from ..timings import Timings
from .request import OpenAIRequest
from .writer import LOWEST_LOGPROB, CompletionUsage, Envelope, OpenAIWriter, Reason, reason_of

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **OpenAIRequest.unsupported,
        "prompt_embeds": [],
        "tools": [[]],
        "top_logprobs": [0],  # here `logprobs` is the number of alternatives
    }

    prompt: OneOrMore
    suffix: Annotated[str, Meta(description="The text after the gap, for a model that fills in the middle.")] = ""
    max_tokens: Annotated[Count, Meta(description="By default the model's own limit, or else 16.")] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    best_of: Count | None = None

    @property
    def skill(self) -> Skill:
        return "infill" if self.suffix else "generate"

    def request(self, model: Model) -> Request:
        if (self.best_of or 0) > self.n:
            raise Unsupported("This server does not support a `best_of` above `n`. Leave it out.", "best_of")
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens is None:
            max_tokens = model.defaults.max_tokens or _DEFAULT_MAX_TOKENS
        if max_tokens == 0 and not self.echo:
            raise InvalidRequest("`max_tokens` must be at least 1, unless `echo` is set.", "max_tokens")
        check_choices(len(prompts := listed(self.prompt, "prompt")), self.n)
        return self._request(
            model,
            prompts=list(map(self._fim_prompt, prompts)) if self.suffix else prompts,
            prompt_field="prompt",
            max_tokens=self._limit(max_tokens),
            logprobs=self.logprobs,
            echo=self.echo,
        )

    def writer(self, model: Model, fingerprint: str) -> "CompletionWriter":
        return CompletionWriter(model.name, fingerprint, bool(self.stream_options.include_usage))

    def _fim_prompt(self, prompt: PromptInput) -> PromptInput:
        if not isinstance(prompt, str) or self.echo:
            raise InvalidRequest("`suffix` needs a `prompt` of text, and no `echo`.", "suffix")
        return FimPrompt(prompt, self.suffix)


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Reason | None


class Completion(Envelope, tag="text_completion"):
    choices: list[CompletionChoice]
    usage: CompletionUsage | None = None


class CompletionWriter(OpenAIWriter):
    id_prefix = "cmpl"

    def whole(self, answer: Answer) -> Completion:
        choices = [_choice(each.text, reason_of(each.finish)) for each in answer.choices]
        return Completion(*self._envelope, choices, CompletionUsage.of(answer.usage), timings=Timings.of(answer.usage))

    def _chunks(self, content: ContentDelta, reason: Reason | None) -> Iterator[Completion]:
        assert isinstance(content, Text)  # only the answer to a conversation is parsed
        yield Completion(*self._envelope, [_choice(content, reason)])

    def _usage_chunk(self, usage: CompletionUsage) -> Completion:
        return Completion(*self._envelope, [], usage)


def _choice(text: Text, reason: Reason | None) -> CompletionChoice:
    return CompletionChoice(text.choice, text.text, _logprobs(text.tokens) if text.tokens else None, reason)


def _logprobs(tokens: list[ScoredToken]) -> CompletionLogprobs:
    return CompletionLogprobs(
        tokens=[token.decoded.text for token in tokens],
        token_logprobs=[None if token.logprob is None else max(LOWEST_LOGPROB, token.logprob) for token in tokens],
        top_logprobs=[_alternatives(token) for token in tokens],
        text_offset=[token.offset for token in tokens],
    )


def _alternatives(token: ScoredToken) -> dict[str, float] | None:
    """The logprobs of the top tokens and the sampled one, by text. Of tokens with equal text, the likeliest is kept."""
    if token.logprob is None:
        return None
    by_text: dict[str, float] = {}
    for decoded, logprob in [*token.top, (token.decoded, token.logprob)]:
        by_text.setdefault(decoded.text, max(LOWEST_LOGPROB, logprob))
    return by_text
