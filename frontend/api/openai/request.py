"""The request fields that OpenAI's routes for generation share, with their limits."""

from collections.abc import Container, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from msgspec import Meta, Struct

from ....protocol.generation import MAX_TOP_LOGPROBS
from ...asgi.bodies import decode_body
from ...core.errors import InvalidRequest
from ...core.ranges import (
    MAX_BIASES,
    MAX_N,
    MAX_STOPS,
    Bias,
    CacheSalt,
    Count,
    Penalty,
    Priority,
    RepetitionPenalty,
    Seed,
    Share,
    StopString,
    StopStrings,
    Temperature,
    TopK,
)
from ...core.tools import Schema
from ...inputs.model import Model
from ...inputs.request import Request, Truncation
from ...structured.grammar.constraint import Constraint
from ...text.repetition import RepetitionLimits
from .formats import ResponseFormat, StructuredOutputs, Texts, at_most_one
from .reasoning import Budget, least_budget
from .writer import WriterOptions

MAX_BAD_WORDS = 1024
MAX_LOGPROB_TOKENS = 128

Alternatives: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
MaxTokens: TypeAlias = Annotated[int, Meta(ge=-1, description="-1 is the model's own limit, or else none.")]
_ShortText: TypeAlias = Annotated[str, Meta(max_length=256)]

_SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
)
_UNSTRUCTURED = StructuredOutputs()


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    """With `include_usage`, puts the usage in every chunk."""


class SamplingRequest(Struct, frozen=True, kw_only=True):
    """The fields that say how to sample an answer and when to end it, which `/v1/responses` takes too."""

    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        "structural_tag": [],
        "json_schema": [],
        "grammar": [""],
        "guided_whitespace_pattern": [],
        "use_beam_search": [False],
        "typical_p": [1],
        "logits_processors": [[]],
        "vllm_xargs": [{}],
        "kv_transfer_params": [{}],
        "ec_transfer_params": [{}],
        "routed_experts_prompt_start": [0],
        "return_weight_versions": [False],
    }
    """Known fields that cannot be honoured, each with the harmless values that are still accepted.

    Fields that cannot change the answer are not listed, and so are ignored: `length_penalty`, since there is no beam
    search, `spaces_between_special_tokens`, since no space is added between tokens, and `return_token_offsets` and
    `return_assistant_tokens_mask`, which vLLM also ignores on these routes.
    """

    nullable: ClassVar[Container[str]] = ()
    """The fields in which a null does not mean the same as no value."""

    model: str | None = None
    """A served name. It may be left out if only one model is suitable."""
    stream: bool = False
    seed: Seed | None = None
    """It is used for every prompt. -1, like the default, is a random seed."""
    temperature: Temperature | None = None
    """The default is the model's own, or else 1. Below 0.00001, sampling is greedy."""
    top_k: TopK | None = None
    top_p: Share | None = None
    """The default is the model's own, or else 1. A value of 0 is greedy."""
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    """It counts the prompt too, while the presence and frequency penalties count only generated tokens."""
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_BIASES)] | None = None
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    """No other token is sampled. Include the end-of-sequence token, or the answer runs to its limit."""
    bad_words: Annotated[list[_ShortText], Meta(max_length=MAX_BAD_WORDS)] = []
    """Bans the token that would complete each word. Other capitals, or another split into tokens, get through."""
    thinking_token_budget: Budget | None = None
    """Ends the reasoning after this many tokens, unless a tool call has begun. -1 is no limit."""
    min_tokens: Count | None = None
    """Until the answer is this long, no stop token is sampled and stop strings are ignored."""
    ignore_eos: bool = False
    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    include_stop_str_in_output: bool = False
    repetition_detection: RepetitionLimits = RepetitionLimits()
    """Ends a choice when a pattern of `min_pattern_size` to `max_pattern_size` tokens comes `min_count` times in a
    row."""
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    """Cuts the prompt to this many tokens, including the BOS that is added. -1 leaves room for `max_tokens`."""
    truncation_side: Literal["left", "right"] = "left"
    """The end of the prompt that is cut."""
    request_id: _ShortText | None = None
    """The end of the answer's `id`, or all of it in Responses. Logs use the header `X-Request-Id` instead."""
    stream_interval: Annotated[int, Meta(ge=1)] = 1
    """The number of tokens in each write of a stream, after the first."""
    add_special_tokens: bool | None = None
    """False adds no BOS. True adds it to a chat too, and adds any EOS that `tokenizer.json` adds."""
    skip_special_tokens: bool = True
    cache_salt: CacheSalt = ""
    priority: Priority = 0

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return decode_body(raw, cls, cls.unsupported, cls.nullable)

    def _truncation(self) -> Truncation | None:
        if (tokens := self.truncate_prompt_tokens) == 0:
            message = "`truncate_prompt_tokens` is 0, which would leave no prompt. Give at least 1, or -1 to fit it in."
            raise InvalidRequest(message, "truncate_prompt_tokens")
        return None if tokens is None else Truncation(None if tokens == -1 else tokens, self.truncation_side)

    def _request(self, model: Model, budgets: Sequence[int | None] = (), **route_fields: Any) -> Request:
        """Builds the `Request` from the shared fields, and the subclass's own thinking `budgets` and `route_fields`."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return Request(
            sampling=model.sampling_with(**{field: getattr(self, field) for field in _SAMPLING_FIELDS}),
            seed=None if self.seed == -1 else self.seed,
            add_special_tokens=self.add_special_tokens,
            truncation=self._truncation(),
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop_strings=stops and list(filter(None, stops)),
            stop_tokens=self.stop_token_ids,
            keeps_stop=self.include_stop_str_in_output,
            repetition=self.repetition_detection if self.repetition_detection.max_pattern_size else None,
            allowed_tokens=self.allowed_token_ids,
            bad_words=self.bad_words,
            thinking_budget=least_budget(self.thinking_token_budget, *budgets),
            stream_interval=self.stream_interval,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            **route_fields,
        )


class OpenAIRequest(SamplingRequest, frozen=True, kw_only=True):
    """The base of the bodies of `/v1/chat/completions` and `/v1/completions`."""

    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    max_completion_tokens: MaxTokens | None = None
    """It overrides `max_tokens`. Either is cut to the rest of the context."""
    n_predict: Annotated[int, Meta(ge=-1)] | None = None
    """llama.cpp's limit, which overrides `max_tokens` and `max_completion_tokens`. 0 only fills the cache."""
    logprob_token_ids: Annotated[list[int], Meta(max_length=MAX_LOGPROB_TOKENS)] = []
    """With `logprobs`, the tokens to report in place of the likeliest."""
    prompt_logprobs: Alternatives | None = None
    """Reports each prompt token with this many alternatives, in vLLM's shape. No cached prefix is used."""
    return_token_ids: bool = False
    """Adds `token_ids`, which cover any hidden reasoning, and `prompt_token_ids`."""
    return_tokens_as_token_ids: bool = False
    """In `logprobs`, writes each token as `token_id:123`."""
    return_prompt_text: bool = False
    """Adds `prompt_text`."""
    response_format: ResponseFormat = ResponseFormat("text")
    structured_outputs: StructuredOutputs = _UNSTRUCTURED
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None

    @property
    def alternatives(self) -> int | None:
        """How many alternatives to report with each token, or None for no logprobs."""
        raise NotImplementedError

    def _limit(self, max_tokens: int | None, echo: bool = False) -> int | None:
        """The most tokens to generate, or None for no limit. `n_predict` comes first, then `max_completion_tokens`."""
        field = "max_tokens"
        if self.max_completion_tokens is not None:
            field, max_tokens = "max_completion_tokens", self.max_completion_tokens
        if max_tokens == 0 and not echo:
            raise InvalidRequest(
                f"`{field}` is 0, which only `echo` allows. Give at least 1, or -1 for no limit.", field
            )
        limit = max_tokens if self.n_predict is None else self.n_predict
        return None if limit == -1 else limit

    def _writer_options(self) -> WriterOptions:
        return WriterOptions(
            include_usage=bool(self.stream_options.include_usage),
            request_id=self.request_id,
            logprobs=self.alternatives is not None,
            token_ids=self.return_token_ids,
            tokens_as_ids=self.return_tokens_as_token_ids,
        )

    def _constraints(self) -> list[Constraint | None]:
        guided = StructuredOutputs(self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        constraints = [self.response_format.constraint("response_format")]
        for prefix, outputs in (("structured_outputs.", self.structured_outputs), ("guided_", guided)):
            if outputs != _UNSTRUCTURED:
                constraints += outputs.constraints(prefix)
        return constraints

    def _request(self, model: Model, budgets: Sequence[int | None] = (), **route_fields: Any) -> Request:
        if self.logprob_token_ids and self.alternatives is None:
            raise InvalidRequest("`logprob_token_ids` needs `logprobs` to be set.", "logprob_token_ids")
        options = self.stream_options
        return super()._request(
            model,
            budgets,
            n=self.n,
            logprobs=self.alternatives,
            logprob_tokens=list(dict.fromkeys(self.logprob_token_ids)),
            prompt_logprobs=self.prompt_logprobs,
            report_tokens=self.return_token_ids,
            report_prompt_tokens=self.return_token_ids,
            report_prompt_text=self.return_prompt_text,
            running_usage=bool(self.stream and options.include_usage and options.continuous_usage_stats),
            constraint=at_most_one(self._constraints()),
            **route_fields,
        )
