"""The parts of a response that chat and text completions share: the envelope, usage, finish reasons and errors."""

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

REASONS: dict[FinishReason, Reason] = {  # `ERROR` is absent, since a failure is raised and makes no `Finish`
    FinishReason.END_OF_SEQUENCE: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.CANCELLED: "stop",
    FinishReason.CONTENT_FILTER: "content_filter",
}

LOWEST_LOGPROB = -9999.0
"""The logprob that is sent in place of minus infinity, which JSON lacks."""

_PLACEHOLDER = "the text"
"""Marks the place of the text in a chunk template."""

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

    def __init__(self, model: str, fingerprint: str, include_usage: bool) -> None:
        self._envelope = (f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time()), model, fingerprint)
        self._include_usage = include_usage
        self._chunk_templates: dict[int, tuple[bytes, bytes]] = {}  # by choice
        self._running_usage: dict[int, CompletionUsage] = {}  # by choice; only under `continuous_usage_stats`

    @abstractmethod
    def whole(self, answer: Answer) -> Envelope: ...

    def stream(self, events: Sequence[Event]) -> bytes:
        frames: list[bytes] = []
        for event in events:
            match event:
                case Text() if event.tokens is None and event.choice in self._chunk_templates:
                    before, after = self._chunk_templates[event.choice]
                    frames += before, _encode(event.text), after
                case Text() | Reasoning() | ToolCall() | Arguments():
                    frames += self._frames(self._chunks(event, None), event.choice)
                    if not (
                        event.choice in self._chunk_templates or self._running_usage or isinstance(events[-1], Usage)
                    ):
                        self._chunk_templates[event.choice] = self._chunk_template(event.choice)
                case Finish():
                    *openings, last = self._chunks(Text(event.choice, ""), reason_of(event))
                    frames += self._frames([*openings, replace(last, timings=Timings.of(event.usage))], event.choice)
                case UsageUpdate():
                    self._running_usage[event.choice] = CompletionUsage.of(event.usage)
                case Usage():
                    if self._include_usage:
                        chunk = self._usage_chunk(CompletionUsage.of(event))
                        frames.append(data_frame(replace(chunk, timings=Timings.of(event))))
                    frames.append(b"data: [DONE]\n\n")
        return b"".join(frames)

    def stream_failure(self, error: RequestError) -> bytes:
        return data_frame(ErrorBody.of(error))

    def _frames(self, chunks: Iterable[Envelope], choice: int) -> Iterator[bytes]:
        """Encodes a choice's chunks, each with the running usage if the request asked for that."""
        if usage := self._running_usage.get(choice):
            chunks = [replace(chunk, usage=usage) for chunk in chunks]
        return map(data_frame, chunks)

    def _chunk_template(self, choice: int) -> tuple[bytes, bytes]:
        """The bytes before and after the text in a choice's chunk of plain text.

        After a choice's first chunk, such chunks differ only in their text, so the rest is encoded once.
        """
        (chunk,) = self._chunks(Text(choice, _PLACEHOLDER), None)
        before, _, after = data_frame(chunk).rpartition(_encode(_PLACEHOLDER))
        return before, after

    @abstractmethod
    def _chunks(self, content: ContentDelta, reason: Reason | None) -> Iterator[Envelope]:
        """The chunks that carry `content`. `reason` is given for a choice's last chunk."""

    @abstractmethod
    def _usage_chunk(self, usage: CompletionUsage) -> Envelope: ...
