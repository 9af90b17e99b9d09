"""The response of `/v1/responses`: a list of items, and the stream of events that builds it."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, Self, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ....protocol.generation import FinishReason
from ...core.aggregator import Answer, join
from ...core.errors import ContextOverflow, InvalidRequest, Overloaded, RequestError
from ...core.events import ContentDelta, Finish, Prefilled, Reasoning, ToolCall, Usage
from ...structured.parsing.values import decode
from ..opaque import pack
from ..parts import Frame, PartsWriter, new_id
from .response_tools import Target
from .writer import CompletionTokensDetails

ItemStatus: TypeAlias = Literal["in_progress", "completed", "incomplete"]

_INCOMPLETE = {FinishReason.LENGTH: "max_output_tokens", FinishReason.CONTENT_FILTER: "content_filter"}


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[None] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class SummaryText(Struct, tag="summary_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: list[SummaryText]
    encrypted_content: str | None = None


class FunctionCallItem(Struct, tag="function_call", omit_defaults=True):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Struct, tag="custom_tool_call", omit_defaults=True):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class CompactionItem(Struct, tag="compaction"):
    id: str
    encrypted_content: str


Item: TypeAlias = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CompactionItem


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: CompletionTokensDetails

    @classmethod
    def of(cls, usage: Usage) -> Self:
        details = InputTokensDetails(usage.cached_tokens), CompletionTokensDetails(usage.reasoning_tokens)
        return cls(
            usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens + usage.completion_tokens, *details
        )


class IncompleteDetails(Struct):
    reason: str


class ResponseError(Struct):
    code: str
    message: str


class ResponseObject(Struct, tag_field="object", tag="response"):
    echoed: ClassVar = (
        *("instructions", "metadata", "parallel_tool_calls", "reasoning"),
        *("temperature", "text", "tool_choice", "tools", "top_p"),
    )

    id: str
    created_at: int
    model: str
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, Any]
    parallel_tool_calls: bool
    reasoning: Any
    temperature: float | None
    text: dict[str, Any]  # LangChain parses a streamed answer only if this names a schema
    tool_choice: Any
    tools: list[dict[str, Any]]
    top_p: float | None
    status: ItemStatus | Literal["failed"] = "in_progress"
    output: list[Item] = []
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseError | None = None
    store: bool = False


class ResponsesWriter(PartsWriter):
    """The `ResponseWriter` of `/v1/responses`.

    `echoed` has the request's fields that a response repeats, and `targets` the client's tools by their functions'
    names.

    Some clients read only a reasoning item's content, and others only its summary, so the summary is the same text
    again. `summary` is whether the client asked for one or declined it, which decides the form that is streamed. A
    client that did neither is streamed both.
    """

    def __init__(
        self, model: str, echoed: Mapping[str, Any], targets: Mapping[str, Target], summary: bool | None
    ) -> None:
        super().__init__()
        self._has_summary = summary is not False
        self._streams_content = summary is not True
        self._response = ResponseObject(created_at=int(time.time()), model=model, **echoed)
        self._targets = targets
        self._item_prefix = new_id("item")
        self._numbers = itertools.count()
        self._created = False  # whether `response.created` has been sent
        self._done: list[Item] = []

    def whole(self, answer: Answer) -> ResponseObject:
        (choice,) = answer.choices
        reason, last = _INCOMPLETE.get(choice.finish.reason), len(choice.parts) - 1
        return replace(
            self._response,
            status="incomplete" if reason else "completed",
            output=[
                self._item(index, part, _status(part, choice.finish if index == last else None))
                for index, part in enumerate(choice.parts)
            ],
            usage=ResponseUsage.of(answer.usage),
            incomplete_details=IncompleteDetails(reason) if reason else None,
        )

    def stream_failure(self, error: RequestError) -> bytes:
        return b"".join(map(self._encode, [*self._opening(), self._failure(error)]))

    def heartbeat(self) -> bytes:
        """Repeats `response.in_progress`, since Codex's idle timer takes no notice of a comment.

        The event has the output so far, because a client may replace its own copy of the response with this one.
        """
        response = replace(self._response, output=[*self._done, *self._open_items()])
        return b"".join(map(self._encode, self._opening() or [("response.in_progress", {"response": response})]))

    def _encode(self, frame: Frame) -> bytes:
        kind, members = frame
        return super()._encode((kind, {"sequence_number": next(self._numbers), **members}))

    def _opening(self) -> list[Frame]:
        """The two events that open every stream, or none if they have been sent."""
        stages, self._created = () if self._created else ("created", "in_progress"), True
        return [(f"response.{stage}", {"response": self._response}) for stage in stages]

    def _failure(self, error: RequestError) -> Frame:
        code = "invalid_prompt" if isinstance(error, InvalidRequest) else "server_error"
        if isinstance(error, ContextOverflow | Overloaded):
            code = error.code
        failed = replace(self._response, status="failed", error=ResponseError(code, str(error)))
        return "response.failed", {"response": failed}

    def _open_items(self) -> list[Item]:
        """The open item, if there is one, as far as it has been streamed."""
        items = [self._item(self._index, part, "in_progress") for part in join(self._part)]
        return [replace(item, input="") if isinstance(item, CustomCallItem) else item for item in items]

    def _begin(self, prefilled: Prefilled) -> Iterator[Frame]:
        yield from self._opening()

    def _open(self, first: ContentDelta) -> Iterator[Frame]:
        match item := self._item(self._index, replace(first, text=""), "in_progress"):
            case MessageItem():
                yield self._added(replace(item, content=[]))
                yield self._item_event("content_part.added", content_index=0, part=item.content[0])
            case ReasoningItem():
                yield self._added(ReasoningItem(item.id, item.status, [], []))
                if self._streams_content:
                    yield self._item_event("content_part.added", content_index=0, part=item.content[0])
                if self._has_summary:
                    yield self._item_event("reasoning_summary_part.added", summary_index=0, part=item.summary[0])
            case _:
                yield self._added(item)

    def _extend(self, first: ContentDelta, text: str) -> Iterator[Frame]:
        if isinstance(first, Reasoning):
            if self._streams_content:
                yield self._item_event("reasoning_text.delta", content_index=0, delta=text)
            if self._has_summary:
                yield self._item_event("reasoning_summary_text.delta", summary_index=0, delta=text)
        elif not isinstance(first, ToolCall):
            yield self._item_event("output_text.delta", content_index=0, delta=text, logprobs=[])
        elif not self._target(first).custom:  # a custom tool's input is unwrapped from JSON, so is sent whole
            yield self._item_event("function_call_arguments.delta", delta=text)

    def _close(self, part: ContentDelta, finish: Finish | None) -> Iterator[Frame]:
        match item := self._item(self._index, part, _status(part, finish)):
            case MessageItem():
                yield self._item_event("output_text.done", content_index=0, text=part.text, logprobs=[])
                yield self._item_event("content_part.done", content_index=0, part=item.content[0])
            case ReasoningItem():
                if self._streams_content:
                    yield self._item_event("reasoning_text.done", content_index=0, text=part.text)
                    yield self._item_event("content_part.done", content_index=0, part=item.content[0])
                if self._has_summary:
                    yield self._item_event("reasoning_summary_text.done", summary_index=0, text=part.text)
                    yield self._item_event("reasoning_summary_part.done", summary_index=0, part=item.summary[0])
            case FunctionCallItem():
                yield self._item_event("function_call_arguments.done", name=item.name, arguments=item.arguments)
            case CustomCallItem():
                yield self._item_event("custom_tool_call_input.delta", delta=item.input)
                yield self._item_event("custom_tool_call_input.done", input=item.input)
        self._done.append(item)
        yield "response.output_item.done", {"output_index": self._index, "item": item}

    def _end(self, answer: Answer) -> Iterator[Frame]:
        response = self.whole(answer)
        yield f"response.{response.status}", {"response": response}

    def _added(self, item: Item) -> Frame:
        return "response.output_item.added", {"output_index": self._index, "item": item}

    def _item_event(self, kind: str, **members: Any) -> Frame:
        """An event about the open item, with that item's id and index."""
        return f"response.{kind}", {"item_id": self._item_id(self._index), "output_index": self._index, **members}

    def _item_id(self, index: int) -> str:
        return f"{self._item_prefix}_{index}"

    def _target(self, call: ToolCall) -> Target:
        return self._targets.get(call.name, Target(call.name))

    def _item(self, index: int, part: ContentDelta, status: ItemStatus) -> Item:
        item_id = self._item_id(index)
        if isinstance(part, Reasoning):
            summary = [SummaryText(part.text)] if self._has_summary else []
            return ReasoningItem(item_id, status, [ReasoningText(part.text)], summary, pack(part.text))
        if not isinstance(part, ToolCall):
            return MessageItem(item_id, status, [OutputText(part.text)])
        target = self._target(part)
        if not target.custom:
            return FunctionCallItem(item_id, status, part.id, target.name, part.text, target.namespace)
        match decode(part.text):
            case {"input": str(text)}:
                return CustomCallItem(item_id, status, part.id, target.name, text, target.namespace)
        return CustomCallItem(item_id, status, part.id, target.name, part.text, target.namespace)


def _status(part: ContentDelta, finish: Finish | None) -> ItemStatus:
    broken = isinstance(part, ToolCall) and not isinstance(decode(part.text), dict)
    return "incomplete" if broken or (finish and finish.reason in _INCOMPLETE) else "completed"
