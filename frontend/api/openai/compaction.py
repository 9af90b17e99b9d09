"""Compaction in the Responses API: the model summarises a conversation into the one item that replaces it."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ....protocol.generation import FinishReason
from ...core.aggregator import Answer
from ...core.errors import ContextOverflow, InvalidRequest, RequestError
from ...core.events import ContentDelta, Event, Finish
from ...inputs.conversation import Conversation, template_variables
from ...text.chat_template import ChatMessage
from ..opaque import pack
from ..parts import Frame, new_id
from .response_items import CompactionItem, ResponseObject, ResponsesWriter, ResponseUsage

MAX_SUMMARY_TOKENS = 4096

_REQUEST_FOR_SUMMARY = """\
This conversation is about to be replaced by a summary, which is all that you will have when you go on with it. Write \
that summary now, and nothing else. Cover what the user wants and any rules that they set, what has been done and \
found, the exact names, paths and values that will be needed again, and what remains to do. Call no tools."""


def summarising(history: list[ChatMessage], variables: dict[str, Any]) -> Conversation:
    """The conversation that asks for a summary. It has no tools and no reasoning, to leave room in a full context."""
    return Conversation([*history, ChatMessage("user", _REQUEST_FOR_SUMMARY)], template_variables("none", variables))


class CompactionWriter(ResponsesWriter):
    """Writes a response whose only output is a `compaction` item."""

    def __init__(self, model: str, echoed: Mapping[str, Any]) -> None:
        super().__init__(model, echoed, targets={}, summary=None)

    def whole(self, answer: Answer) -> ResponseObject:
        item = CompactionItem(self._item_id(0), pack(_summary(answer)))
        return replace(self._response, status="completed", output=[item], usage=ResponseUsage.of(answer.usage))

    def _frames(self, event: Event) -> Iterator[Frame]:
        if not isinstance(event, ContentDelta | Finish):
            yield from super()._frames(event)

    def _end(self, answer: Answer) -> Iterator[Frame]:
        try:
            response = self.whole(answer)
        except RequestError as error:
            yield self._failure(error)
            return
        for stage in ("added", "done"):
            yield f"response.output_item.{stage}", {"output_index": 0, "item": response.output[0]}
        yield "response.completed", {"response": response}


class InputText(Struct, tag="input_text"):
    text: str


class RetainedMessage(Struct, tag="message"):
    id: str
    role: str
    content: list[InputText]
    status: str = "completed"


class CompactedResponse(Struct, tag_field="object", tag="response.compaction"):
    id: str
    created_at: int
    output: list[RetainedMessage | CompactionItem]
    usage: ResponseUsage


class CompactedWriter(CompactionWriter):
    """The `ResponseWriter` of `/v1/responses/compact`, whose output is the whole of the client's next `input`."""

    def __init__(self, model: str, echoed: Mapping[str, Any], retained: list[ChatMessage]) -> None:
        super().__init__(model, echoed)
        self._retained = retained

    def whole(self, answer: Answer) -> CompactedResponse:  # type: ignore[override]  # it is never streamed
        messages = [RetainedMessage(new_id("msg"), each.role, [InputText(each.content)]) for each in self._retained]
        item = CompactionItem(self._item_id(0), pack(_summary(answer)))
        response = self._response
        return CompactedResponse(response.id, response.created_at, [*messages, item], ResponseUsage.of(answer.usage))


def _summary(answer: Answer) -> str:
    """The model's summary. Raises if there is none fit to replace a history, so that the client keeps its own."""
    (choice,) = answer.choices
    if choice.finish.filled_context:
        raise ContextOverflow(choice.finish.max_model_len, answer.usage.prompt_tokens, "input")
    if choice.finish.reason is FinishReason.CONTENT_FILTER:
        raise InvalidRequest("The summary of `input` has a blocked phrase, so nothing was compacted.", "input")
    if not (summary := choice.text.text.strip() or choice.reasoning.strip()):
        raise RequestError("Server error. The model wrote an empty summary, so nothing was compacted.")
    return summary
