"""Writes an answer, whole or streamed, and an error, in llama.cpp's own ("native") shapes."""

import codecs
import functools
import math
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any, Literal, Self, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ....protocol.generation import FinishReason
from ...core.aggregator import Answer
from ...core.errors import ContextOverflow, NotImplementedByModel, RequestError
from ...core.events import DecodedToken, Event, Finish, ScoredToken, Text
from ...inputs.model import Model
from ...serving.dialect import data_frame
from ...serving.json_pieces import lazy_list
from ..timings import Timings
from .settings import Settings

StopType: TypeAlias = Literal["eos", "word", "limit", "none"]

STOP_TYPES: dict[FinishReason, StopType] = {  # `ERROR` is absent, since a failure is raised and makes no `Finish`
    FinishReason.END_OF_SEQUENCE: "eos",
    FinishReason.STOP: "word",
    FinishReason.LENGTH: "limit",
    FinishReason.REPETITION: "limit",
    FinishReason.CANCELLED: "none",
    FinishReason.CONTENT_FILTER: "none",
}

_ERROR_TYPES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.TOO_MANY_REQUESTS: "unavailable_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "server_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "unavailable_error",
}
_LOWEST_FLOAT = -3.4028234663852886e38


class NativeError(Struct, omit_defaults=True):
    code: int
    message: str
    type: str
    n_prompt_tokens: int | None = None
    n_ctx: int | None = None


class NativeErrorBody(Struct):
    error: NativeError

    @classmethod
    def of(cls, error: RequestError) -> Self:
        if isinstance(error, ContextOverflow):
            return cls(NativeError(error.status, str(error), "exceed_context_size_error", error.tokens, error.limit))
        if isinstance(error, NotImplementedByModel):
            return cls(NativeError(error.status, str(error), "not_supported_error"))
        return cls(NativeError(error.status, str(error), _ERROR_TYPES.get(error.status, "invalid_request_error")))


class Candidate(Struct, omit_defaults=True):
    """A token with `logprob` and `top_logprobs` or, under `post_sampling_probs`, with `prob` and `top_probs`."""

    id: int
    token: str
    bytes: list[int]
    logprob: float | None = None
    prob: float | None = None
    top_logprobs: "list[Candidate] | None" = None
    top_probs: "list[Candidate] | None" = None


class NativeChunk(Struct, kw_only=True, omit_defaults=True):
    index: int
    content: str
    tokens: list[int]
    stop: bool
    id_slot: int  # always -1, since a client cannot pick or keep a slot
    tokens_predicted: int
    tokens_evaluated: int
    timings: Timings | None = None
    completion_probabilities: list[Candidate] | None = None


class NativeCompletion(NativeChunk, kw_only=True):
    model: str
    generation_settings: dict[str, Any]
    prompt: str
    has_new_line: bool
    truncated: bool
    stop_type: StopType
    stopping_word: str
    tokens_cached: int  # the context in use at the end, which editors show


class NativeWriter:
    """The `ResponseWriter` of `/completion` and `/infill`. `fields` is the request's `response_fields`."""

    def __init__(self, model: Model, settings: Settings, return_tokens: bool, fields: list[str]) -> None:
        self._model = model
        self._settings = settings
        self._return_tokens = return_tokens
        self._fields = fields
        self._multiline: set[int] = set()  # the choices that have had a new line
        self._prompt: tuple[list[int], str] = [], ""  # the last prompt decoded; the next choice may share it

    def whole(self, answer: Answer) -> object:
        results = lazy_list(answer.choices, lambda each: self._result(each.text, each.finish), piece_items=1)
        return results if len(answer.choices) > 1 else results[0]

    def stream(self, events: Sequence[Event]) -> Iterator[bytes]:
        for event in events:
            match event:
                case Text() if event.text or event.tokens:
                    yield from data_frame(self._chunk(event))
                case Finish():
                    yield from data_frame(self._result(Text(event.choice, ""), event))

    def stream_failure(self, error: RequestError) -> bytes:
        return b"".join(data_frame(NativeErrorBody.of(error)))

    @functools.cached_property
    def _described_settings(self) -> dict[str, Any]:
        """The `generation_settings` of a result, made once for all choices since it tokenizes `logit_bias`."""
        return self._settings.described(self._model.tokenizer)

    def _chunk(self, text: Text) -> NativeChunk:
        assert text.usage is not None  # the request sets `report_tokens`
        if "\n" in text.text:
            self._multiline.add(text.choice)
        return NativeChunk(
            index=text.choice,
            content=text.text,
            tokens=[token.decoded.token for token in text.tokens or ()],
            stop=False,
            id_slot=-1,
            tokens_predicted=text.usage.completion_tokens,
            tokens_evaluated=text.usage.prompt_tokens,
            timings=Timings.of(text.usage) if self._settings.timings_per_token else None,
            completion_probabilities=self._probabilities(text),
        )

    def _result(self, text: Text, finish: Finish) -> object:
        usage = finish.usage
        length = usage.prompt_tokens + usage.completion_tokens
        if finish.prompt is not self._prompt[0]:
            self._prompt = finish.prompt, self._model.tokenizer.decode(finish.prompt)
        result = NativeCompletion(
            index=text.choice,
            content=text.text,
            tokens=[token.decoded.token for token in text.tokens or ()] if self._return_tokens else [],
            stop=True,
            id_slot=-1,
            tokens_predicted=usage.completion_tokens,
            tokens_evaluated=usage.prompt_tokens,
            timings=Timings.of(usage),
            completion_probabilities=self._probabilities(text),
            model=self._model.name,
            generation_settings=self._described_settings | {"n_ctx": finish.max_model_len},
            prompt=self._prompt[1],
            has_new_line="\n" in text.text or text.choice in self._multiline,
            truncated=finish.filled_context,
            stop_type=STOP_TYPES[finish.reason],
            stopping_word=finish.stop_string or "",
            tokens_cached=max(length - 1, usage.prompt_tokens),
        )
        if not self._fields:
            return result
        fields = msgspec.to_builtins(replace(result, completion_probabilities=None))  # which may be a lazy list
        return _select_fields(fields | {"completion_probabilities": result.completion_probabilities}, self._fields)

    def _probabilities(self, text: Text) -> list[Candidate] | None:
        return lazy_list(text.tokens, self._entry) if self._settings.n_probs and text.tokens else None

    def _entry(self, token: ScoredToken) -> Candidate:
        assert token.logprob is not None  # no prompt is echoed
        entry = self._candidate(token.decoded, token.logprob)
        top = [self._candidate(decoded, logprob) for decoded, logprob in token.top]
        if self._settings.post_sampling_probs:
            entry.top_probs = [each for each in top if each.prob]
        else:
            entry.top_logprobs = top
        return entry

    def _candidate(self, decoded: DecodedToken, logprob: float) -> Candidate:
        whole_characters, _ = codecs.utf_8_decode(decoded.utf8, "replace", False)
        fields = decoded.token, whole_characters, list(decoded.utf8)
        if self._settings.post_sampling_probs:
            return Candidate(*fields, prob=math.exp(logprob))
        return Candidate(*fields, logprob=max(logprob, _LOWEST_FLOAT))


def _select_fields(result: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """Keeps only the values at `paths`. A path such as `timings/prompt_n` is its own key; a missing one is left out."""
    picked = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked
