"""The request fields that chat and text completions share, with their limits."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from msgspec import Meta, Struct

from ...asgi.bodies import decode_body
from ...core.ranges import (
    MAX_BIASES,
    MAX_N,
    MAX_STOPS,
    Bias,
    CacheSalt,
    Count,
    Penalty,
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
from ...inputs.request import Request
from ...structured.grammar.constraint import Constraint
from .formats import ResponseFormat, StructuredOutputs, Texts, at_most_one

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
    continuous_usage_stats: Annotated[bool, Meta(description="With `include_usage`, in every chunk.")] | None = None


class OpenAIRequest(Struct, frozen=True, kw_only=True):
    """The base of the bodies of `/v1/chat/completions` and `/v1/completions`."""

    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        "structural_tag": [],
        "json_schema": [],
        "grammar": [""],
        "allowed_token_ids": [],
        "bad_words": [[]],
        "use_beam_search": [False],
        "include_stop_str_in_output": [False],
        "truncate_prompt_tokens": [],
        "prompt_logprobs": [],
        "return_token_ids": [False],
        "return_tokens_as_token_ids": [False],
        "typical_p": [1],
    }
    """Known fields that cannot be honoured, each with the harmless values that are still accepted."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    seed: Seed | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_BIASES)] | None = None
    n_predict: Annotated[int, Meta(ge=-1, description="llama.cpp's limit: 0 only fills the cache.")] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool = False
    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    cache_salt: CacheSalt = ""
    response_format: ResponseFormat = ResponseFormat("text")
    structured_outputs: StructuredOutputs = _UNSTRUCTURED
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return decode_body(raw, cls, cls.unsupported)

    def _limit(self, max_tokens: int | None) -> int | None:
        """The most tokens to generate, or None for no limit. llama.cpp's `n_predict` overrides `max_tokens`."""
        if self.n_predict is None:
            return max_tokens
        return None if self.n_predict < 0 else self.n_predict

    def _constraints(self) -> list[Constraint | None]:
        guided = StructuredOutputs(self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        constraints = [self.response_format.constraint("response_format")]
        for prefix, outputs in (("structured_outputs.", self.structured_outputs), ("guided_", guided)):
            if outputs != _UNSTRUCTURED:
                constraints += outputs.constraints(prefix)
        return constraints

    def _request(self, model: Model, **route_fields: Any) -> Request:
        """Builds the `Request` from the shared fields, and from `route_fields`, which the subclass supplies."""
        options = self.stream_options
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return Request(
            sampling=model.sampling_with(**{field: getattr(self, field) for field in _SAMPLING_FIELDS}),
            seed=self.seed,
            n=self.n,
            add_special_tokens=self.add_special_tokens,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop_strings=stops and list(filter(None, stops)),
            stop_tokens=self.stop_token_ids,
            running_usage=bool(self.stream and options.include_usage and options.continuous_usage_stats),
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            constraint=at_most_one(self._constraints()),
            **route_fields,
        )
