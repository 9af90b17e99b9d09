"""The request and the response of `/v1/completions`."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from msgspec import UNSET, Struct, UnsetType

from ...core.aggregator import Answer, Completed
from ...core.errors import InvalidRequest, Unsupported
from ...core.events import ContentDelta, Finish, PromptFacts, ScoredToken, Text
from ...core.prompts import OneOrMore, check_choices, listed
from ...core.ranges import Count
from ...inputs.model import Model, Skill
from ...inputs.request import PromptInput, Request
from ...serving.json_pieces import LazyItems, concatenated, lazy_list
from ...text.infill import FimPrompt
from ..timings import Timings
from .request import Alternatives, MaxTokens, OpenAIRequest
from .writer import (
    LOWEST_LOGPROB,
    CompletionUsage,
    Envelope,
    OpenAIWriter,
    PromptFields,
    Reason,
    StopReason,
    WriterOptions,
    prompt_logprob_items,
    reasons,
    with_prompt,
)

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **OpenAIRequest.unsupported,
        "prompt_embeds": [],
        "tools": [[]],
        "top_logprobs": [0],  # here `logprobs` is the number of alternatives
    }
    nullable: ClassVar[Container[str]] = ("max_tokens",)

    prompt: OneOrMore
    """A string or token ids, or a list of either. Choice `j` of prompt `i` has the index `i * n + j`."""
    suffix: str = ""
    """The text after the gap, for a model that fills in the middle."""
    max_tokens: MaxTokens | UnsetType | None = UNSET
    """The default is the model's own limit, or else 16. Null and -1 give the model's own limit, or else none."""
    logprobs: Alternatives | bool | None = None
    echo: bool = False
    """Puts the prompt first, with its logprobs if asked. It allows a `max_tokens` of 0."""
    best_of: Count | None = None
    """At most `n`, since no candidates are ranked."""

    @property
    def skill(self) -> Skill:
        return "infill" if self.suffix else "generate"

    @property
    def alternatives(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)

    def request(self, model: Model) -> Request:
        if (self.best_of or 0) > self.n:
            raise Unsupported("This server does not support a `best_of` above `n`. Leave it out.", "best_of")
        usual = model.defaults.max_tokens or _DEFAULT_MAX_TOKENS
        check_choices(len(prompts := listed(self.prompt, "prompt")), self.n)
        return self._request(
            model,
            prompts=list(map(self._fim_prompt, prompts)) if self.suffix else prompts,
            prompt_field="prompt",
            max_tokens=self._limit(usual if self.max_tokens is UNSET else self.max_tokens, self.echo),
            echo=self.echo,
        )

    def writer(self, model: Model, fingerprint: str) -> "CompletionWriter":
        return CompletionWriter(model.name, fingerprint, self._writer_options())

    def _fim_prompt(self, prompt: PromptInput) -> PromptInput:
        if not isinstance(prompt, str) or self.echo or self.truncate_prompt_tokens:
            message = "`suffix` needs a `prompt` of text, with no `echo` and no `truncate_prompt_tokens`."
            raise InvalidRequest(message, "suffix")
        return FimPrompt(prompt, self.suffix)


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(PromptFields):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Reason | None
    stop_reason: StopReason | UnsetType = UNSET
    token_ids: list[int] | None = None


class Completion(Envelope, tag="text_completion"):
    choices: list[CompletionChoice]
    usage: CompletionUsage | None = None


class _PromptArrays:
    """One prompt's logprobs and echoed tokens. If it has several choices, each array is encoded once for them all."""

    def __init__(self, facts: PromptFacts, options: WriterOptions) -> None:
        self.facts, shared = facts, facts.choices > 1
        self.ranked = prompt_logprob_items(facts, shared)
        self.echoed = [LazyItems(facts.echoed_tokens or (), column, shared) for column in _columns(options)]


class CompletionWriter(OpenAIWriter):
    id_prefix = "cmpl"
    _arrays: _PromptArrays | None = None  # of the latest prompt only, since a prompt's choices come together

    def whole(self, answer: Answer) -> Completion:
        choices = lazy_list(answer.choices, self._whole_choice, piece_items=1)
        return Completion(*self._envelope, choices, CompletionUsage.of(answer.usage), timings=Timings.of(answer.usage))

    def _whole_choice(self, choice: Completed) -> CompletionChoice:
        return self._choice(choice.text, choice.finish, choice.prompt)

    def _chunks(self, content: ContentDelta, finish: Finish | None) -> Iterator[Completion]:
        assert isinstance(content, Text)  # only the answer to a conversation is parsed
        yield Completion(*self._envelope, [self._choice(content, finish, self._prompts.pop(content.choice, None))])

    def _usage_chunk(self, usage: CompletionUsage) -> Completion:
        return Completion(*self._envelope, [], usage)

    def _choice(self, text: Text, finish: Finish | None, prompt: PromptFacts | None) -> CompletionChoice:
        options, scored = self._options, self._options.scored(text)
        choice = CompletionChoice(text.choice, text.text, None, *reasons(finish), options.generated_ids(text))
        if prompt is not None:
            if self._arrays is None or self._arrays.facts is not prompt:
                self._arrays = _PromptArrays(prompt, options)
            with_prompt(choice, prompt, self._arrays.ranked).text = (prompt.echo or "") + text.text
            if prompt.echoed_tokens is not None:
                generated = [LazyItems(scored or (), column) for column in _columns(options)]
                choice.logprobs = CompletionLogprobs(*map(concatenated, self._arrays.echoed, generated))
                return choice
        if scored:
            choice.logprobs = CompletionLogprobs(*[lazy_list(scored, column) for column in _columns(options)])
        return choice


def _columns(options: WriterOptions) -> list[Callable[[ScoredToken], Any]]:
    """For each field of `CompletionLogprobs`, the function that gives a token's item in it."""
    return [
        lambda token: options.name(token.decoded),
        lambda token: None if token.logprob is None else max(LOWEST_LOGPROB, token.logprob),
        partial(_alternatives, options=options),
        lambda token: token.offset,
    ]


def _alternatives(token: ScoredToken, options: WriterOptions) -> dict[str, float] | None:
    """The logprobs of the top tokens and the sampled one, by name. Of tokens with one name, the likeliest is kept."""
    if token.logprob is None:
        return None
    by_name: dict[str, float] = {}
    for decoded, logprob in [*token.top, (token.decoded, token.logprob)]:
        by_name.setdefault(options.name(decoded), max(LOWEST_LOGPROB, logprob))
    return by_name
