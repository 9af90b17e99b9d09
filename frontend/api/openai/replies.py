"""What chat and text completions share on the way out: the envelope, usage, finish reasons and errors."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from http import HTTPStatus
from typing import ClassVar, Literal, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ....protocol.generation import FinishReason
from ...core.aggregator import Answer
from ...core.errors import RequestError
from ...core.events import Arguments, ContentDelta, Event, Finish, Reasoning, Text, ToolCall, Usage, UsageUpdate
from ...serving.dialect import data_frame
from ..timings import Timings

Reason: TypeAlias = Literal["stop", "length", "content_filter", "tool_calls"]

REASONS: dict[FinishReason, Reason] = {  # `ERROR` is never a finish: it is raised
    FinishReason.END_OF_SEQUENCE: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.CANCELLED: "stop",
    FinishReason.CONTENT_FILTER: "content_filter",
}

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON lacks."""

_SLOT = "the text"
"""Marks the place of the text in a mould."""

_encode = msgspec.json.Encoder().encode


def reason_of(finish: Finish) -> Reason:
    return "tool_calls" if finish.called else REASONS[finish.reason]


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


class _Timed(Struct, kw_only=True, omit_defaults=True):
    timings: Timings | None = None  # in a stream, with each choice's finish and with the usage


class Envelope(_Timed, tag_field="object"):
    """Each kind adds its `choices` and its `usage`."""

    id: str
    created: int
    model: str
    system_fingerprint: str


def server_name(simulated: bool) -> str:
    return "tokenyard-simulated" if simulated else "tokenyard"


class OpenAIReply(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, model: str, fingerprint: str, include_usage: bool) -> None:
        self._envelope = (f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time()), model, fingerprint)
        self._include_usage = include_usage
        self._moulds: dict[int, tuple[bytes, bytes]] = {}  # by choice: what goes before and after its text
        self._spent: dict[int, CompletionUsage] = {}  # by choice, if each chunk is to have it

    @abstractmethod
    def whole(self, answer: Answer) -> Envelope: ...

    def stream(self, events: Sequence[Event]) -> bytes:
        frames: list[bytes] = []
        for event in events:
            match event:
                case Text() if event.tokens is None and event.choice in self._moulds:
                    before, after = self._moulds[event.choice]
                    frames += before, _encode(event.text), after
                case Text() | Reasoning() | ToolCall() | Arguments():
                    frames += self._frames(self._chunks(event, None), event.choice)
                    if not (event.choice in self._moulds or self._spent or isinstance(events[-1], Usage)):
                        self._moulds[event.choice] = self._mould(event.choice)
                case Finish():
                    *openings, last = self._chunks(Text(event.choice, ""), reason_of(event))
                    frames += self._frames([*openings, replace(last, timings=Timings.of(event.usage))], event.choice)
                case UsageUpdate():
                    self._spent[event.choice] = CompletionUsage.of(event.usage)
                case Usage():
                    if self._include_usage:
                        chunk = self._usage_chunk(CompletionUsage.of(event))
                        frames.append(data_frame(replace(chunk, timings=Timings.of(event))))
                    frames.append(b"data: [DONE]\n\n")
        return b"".join(frames)

    def stream_failure(self, error: RequestError) -> bytes:
        return data_frame(ErrorBody.of(error))

    def _frames(self, chunks: Iterable[Envelope], choice: int) -> Iterator[bytes]:
        if usage := self._spent.get(choice):
            chunks = [replace(chunk, usage=usage) for chunk in chunks]
        return map(data_frame, chunks)

    def _mould(self, choice: int) -> tuple[bytes, bytes]:
        """After a choice's first chunk, those of plain text differ in nothing else, so the rest is encoded once."""
        (chunk,) = self._chunks(Text(choice, _SLOT), None)
        before, _, after = data_frame(chunk).rpartition(_encode(_SLOT))
        return before, after

    @abstractmethod
    def _chunks(self, piece: ContentDelta, reason: Reason | None) -> Iterator[Envelope]: ...

    @abstractmethod
    def _usage_chunk(self, usage: CompletionUsage) -> Envelope: ...
