"""The parts of a response that chat and text completions share: the envelope, usage, finish reasons and errors."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from http import HTTPStatus
from typing import ClassVar, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from ....protocol.generation import FinishReason
from ...core.aggregator import Answer
from ...core.errors import RequestError
from ...core.events import (
    Arguments,
    ContentDelta,
    DecodedToken,
    Event,
    Finish,
    PromptDetails,
    PromptFacts,
    RankedToken,
    Reasoning,
    ScoredToken,
    Text,
    ToolCall,
    Usage,
    UsageUpdate,
)
from ...serving.dialect import data_frame
from ...serving.json_pieces import LazyItems, concatenated, lazy_list
from ..timings import Timings

Prompted = TypeVar("Prompted", bound="PromptFields")
Reason: TypeAlias = Literal["stop", "length", "content_filter", "tool_calls", "repetition"]
StopReason: TypeAlias = str | int | None

REASONS: dict[FinishReason, Reason] = {  # `ERROR` is absent, since a failure is raised and makes no `Finish`
    FinishReason.END_OF_SEQUENCE: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.CANCELLED: "stop",
    FinishReason.CONTENT_FILTER: "content_filter",
    FinishReason.REPETITION: "repetition",
}

LOWEST_LOGPROB = -9999.0
"""The logprob that is sent in place of minus infinity, which JSON lacks."""

_PLACEHOLDER = "the text"
"""Marks the place of the text in a chunk template."""

_encode = msgspec.json.Encoder().encode


def reasons(finish: Finish | None) -> tuple[Reason | None, StopReason | UnsetType]:
    """A choice's `finish_reason` and vLLM's `stop_reason`, which a chunk has only if it is the choice's last."""
    if finish is None:
        return None, UNSET
    matched: StopReason = finish.stop_string or finish.stop_token
    if finish.reason is not FinishReason.STOP:
        matched = "repetition_detected" if finish.reason is FinishReason.REPETITION else None
    return "tool_calls" if finish.called else REASONS[finish.reason], matched


class PromptLogprob(Struct):
    logprob: float
    rank: int
    decoded_token: str


_ById: TypeAlias = dict[int, PromptLogprob] | None
_FIRST_TOKEN: LazyItems[_ById] = LazyItems([None], lambda none: none)

PromptLogprobs: TypeAlias = list[_ById]
"""For each token of the prompt, itself and its alternatives by id. The first token has None."""


class PromptFields(Struct, kw_only=True, omit_defaults=True):
    """What a request asked to be told of its prompt. A chat sets these in its envelope, and a completion by choice."""

    prompt_token_ids: list[int] | None = None
    prompt_text: str | None = None
    prompt_logprobs: PromptLogprobs | None = None


def with_prompt(fields: Prompted, facts: PromptFacts | None, logprobs: LazyItems[_ById] | None = None) -> Prompted:
    """Fills in the `PromptFields` of a response or a choice.

    `logprobs` is the result of `prompt_logprob_items`, if the caller shares one among the prompt's choices.
    """
    if facts is not None:
        fields.prompt_token_ids, fields.prompt_text = facts.tokens, facts.text
        if facts.logprobs is not None:
            fields.prompt_logprobs = concatenated(_FIRST_TOKEN, logprobs or prompt_logprob_items(facts, shared=False))
    return fields


def prompt_logprob_items(facts: PromptFacts, shared: bool) -> LazyItems[_ById]:
    """The items of `prompt_logprobs`, from the prompt's second token on."""
    return LazyItems(facts.logprobs or (), _by_id, shared)


def _by_id(candidates: list[RankedToken]) -> dict[int, PromptLogprob]:
    return {
        each.decoded.token: PromptLogprob(max(LOWEST_LOGPROB, each.logprob), each.rank, each.decoded.text)
        for each in candidates
    }


def token_id(token: ScoredToken) -> int:
    return token.decoded.token


class WriterOptions(Struct, frozen=True):
    """What a request asks of the form of its response."""

    include_usage: bool = False
    request_id: str | None = None  # the end of the response's id, which is otherwise random
    logprobs: bool = False
    token_ids: bool = False
    tokens_as_ids: bool = False  # logprobs name each token by its id, and not by its text

    def name(self, decoded: DecodedToken) -> str:
        """How logprobs name a token."""
        return f"token_id:{decoded.token}" if self.tokens_as_ids else decoded.text

    def scored(self, content: ContentDelta) -> Collection[ScoredToken] | None:
        """The tokens whose logprobs go with `content`, if any do."""
        return content.tokens if self.logprobs and isinstance(content, Text) else None

    def generated_ids(self, content: ContentDelta) -> list[int] | None:
        """The `token_ids` that go with `content`, or None if they are not asked for."""
        tokens = content.tokens if isinstance(content, Text) else None
        return lazy_list(tokens or (), token_id) if self.token_ids else None


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(Struct):
    error: ErrorDetail

    @classmethod
    def of(cls, error: RequestError) -> "ErrorBody":
        kind = "server_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            kind = "rate_limit_error"
        return cls(ErrorDetail(str(error), kind, error.param, error.code))


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails

    @classmethod
    def of(cls, usage: Usage) -> "CompletionUsage":
        total_tokens = usage.prompt_tokens + usage.completion_tokens
        details = PromptTokensDetails(usage.cached_tokens), CompletionTokensDetails(usage.reasoning_tokens)
        return cls(usage.prompt_tokens, usage.completion_tokens, total_tokens, *details)


class _Timed(PromptFields, kw_only=True, omit_defaults=True):
    timings: Timings | None = None  # in a stream, only in each choice's last chunk and in the usage chunk


class Envelope(_Timed, tag_field="object"):
    """The fields common to every completion and chunk. Each subclass adds its `choices` and its `usage`."""

    id: str
    created: int
    model: str
    system_fingerprint: str


class OpenAIWriter(ABC):
    """The base of the `ResponseWriter`s of chat and text completions. A subclass supplies the shape of its chunks."""

    id_prefix: ClassVar[str]

    def __init__(self, model: str, fingerprint: str, options: WriterOptions) -> None:
        response_id = f"{self.id_prefix}-{options.request_id or secrets.token_hex(12)}"
        self._envelope = (response_id, int(time.time()), model, fingerprint)
        self._options = options
        self._prompts: dict[int, PromptFacts] = {}  # by choice, until a chunk has carried them
        self._chunk_templates: dict[int, tuple[bytes, bytes]] = {}  # by choice
        self._running_usage: dict[int, CompletionUsage] = {}  # by choice; only under `continuous_usage_stats`

    @abstractmethod
    def whole(self, answer: Answer) -> Envelope: ...

    def stream(self, events: Sequence[Event]) -> Iterator[bytes]:
        for event in events:
            match event:
                case Text() if event.tokens is None and event.choice in self._chunk_templates:
                    before, after = self._chunk_templates[event.choice]
                    yield before + _encode(event.text) + after
                case Text() | Reasoning() | ToolCall() | Arguments():
                    yield from self._frames(self._chunks(event, None), event.choice)
                    if not (
                        event.choice in self._chunk_templates or self._running_usage or isinstance(events[-1], Usage)
                    ):
                        self._chunk_templates[event.choice] = self._chunk_template(event.choice)
                case Finish():
                    *openings, last = self._chunks(Text(event.choice, ""), event)
                    yield from self._frames([*openings, replace(last, timings=Timings.of(event.usage))], event.choice)
                case PromptDetails():
                    self._prompts[event.choice] = event.facts
                    if event.facts.echo is not None:  # it has a chunk to itself
                        yield from self._frames(self._chunks(Text(event.choice, ""), None), event.choice)
                case UsageUpdate():
                    self._running_usage[event.choice] = CompletionUsage.of(event.usage)
                case Usage():
                    if self._options.include_usage:
                        chunk = self._usage_chunk(CompletionUsage.of(event))
                        yield from data_frame(replace(chunk, timings=Timings.of(event)))
                    yield b"data: [DONE]\n\n"

    def stream_failure(self, error: RequestError) -> bytes:
        return b"".join(data_frame(ErrorBody.of(error)))

    def _frames(self, chunks: Iterable[Envelope], choice: int) -> Iterator[bytes]:
        """Encodes a choice's chunks, each with the running usage if the request asked for that."""
        usage = self._running_usage.get(choice)
        for chunk in chunks:
            yield from data_frame(replace(chunk, usage=usage) if usage else chunk)

    def _chunk_template(self, choice: int) -> tuple[bytes, bytes]:
        """The bytes before and after the text in a choice's chunk of plain text.

        After a choice's first chunk, such chunks differ only in their text, so the rest is encoded once.
        """
        (chunk,) = self._chunks(Text(choice, _PLACEHOLDER), None)
        before, _, after = b"".join(data_frame(chunk)).rpartition(_encode(_PLACEHOLDER))
        return before, after

    @abstractmethod
    def _chunks(self, content: ContentDelta, finish: Finish | None) -> Iterator[Envelope]:
        """The chunks that carry `content`. `finish` is given for a choice's last chunk."""

    @abstractmethod
    def _usage_chunk(self, usage: CompletionUsage) -> Envelope: ...
