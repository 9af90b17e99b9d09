"""Chat messages as OpenAI's clients send them, and their conversion to the `ChatMessage` that a template reads."""

from typing import Any, Literal

from msgspec import Struct

from ...core.errors import InvalidRequest
from ...text.chat_template import ChatMessage, PastCall
from ...text.image_marks import join_parts
from ..history import TEXT_ONLY, Attachments, newest_index, past_call, unreadable

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_REASONING_PARTS = ("thinking", "reasoning")
_IMAGE_PARTS = ("image_url", "input_image")


class ContentPart(Struct, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None  # vLLM's clients send a string, and Mistral's a list
    image_url: str | dict[str, Any] | None = None  # the URL, or in a chat completion an object that has the `url`


class ReasoningDetail(Struct, frozen=True):
    """An entry of OpenRouter's `reasoning_details` or of LiteLLM's `thinking_blocks`. An encrypted one has no text."""

    text: str | None = None
    summary: str | None = None
    thinking: str | None = None


class FunctionCall(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class CustomCall(Struct, frozen=True):
    name: str
    input: str


class ToolCall(Struct, frozen=True):
    function: FunctionCall | None = None
    custom: CustomCall | None = None
    id: str | None = None

    def past_call(self, field: str) -> PastCall:
        if self.function:
            return past_call(self.id, self.function.name, self.function.arguments)
        if self.custom:
            return past_call(self.id, self.custom.name, {"input": self.custom.input})
        raise InvalidRequest(f"`{field}.function` is missing.", f"{field}.function")


class Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]  # `function` is `tool`'s old name
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[ReasoningDetail] | None = None
    thinking_blocks: list[ReasoningDetail] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None  # the deprecated form of `tool_calls`, for one call
    refusal: str | None = None
    audio: Any = None

    def chat_message(self, field: str, newest: bool, attachments: Attachments = TEXT_ONLY) -> ChatMessage:
        """Converts the message. `field` is its path in the body, for errors."""
        sent = self.tool_calls or ([ToolCall(self.function_call)] if self.function_call else [])
        calls = [call.past_call(f"{field}.tool_calls[{index}]") for index, call in enumerate(sent)]
        if calls and self.role != "assistant":
            raise InvalidRequest(f"`{field}` has calls, which only an assistant's message may have.", field)
        role = "tool" if self.role == "function" else self.role
        if self.content is None and role not in ("assistant", "tool"):
            raise InvalidRequest(f"`{field}.content` is missing.", f"{field}.content")
        text = joined_text(self.content or "", f"{field}.content", newest and role != "tool", attachments)
        audio = None if self.audio is None else unreadable("audio", f"{field}.audio", newest)
        return ChatMessage(
            role=role,
            content="\n".join(filter(None, [text, self.refusal, audio])),
            name=self.name,
            reasoning_content=self._reasoning(f"{field}.content") or None,
            tool_calls=calls or None,
            tool_call_id=self.tool_call_id,
        )

    def _reasoning(self, field: str) -> str:
        """The reasoning, from the first of the places where clients put it. Some fill in several."""
        details = self.reasoning_details or self.thinking_blocks or ()
        parts = self.content if isinstance(self.content, list) else []
        thoughts = [part.thinking or part.text or "" for part in parts if part.type in _REASONING_PARTS]
        return (
            self.reasoning_content
            or self.reasoning
            or "".join(detail.text or detail.summary or detail.thinking or "" for detail in details)
            or "\n".join(joined_text(thought, field) for thought in thoughts)
        )


def chat_messages(messages: list[Message], attachments: Attachments) -> list[ChatMessage]:
    """Converts a request's `messages`."""
    newest = newest_index([message.role for message in messages])
    return [
        message.chat_message(f"messages[{index}]", index == newest, attachments)
        for index, message in enumerate(messages)
    ]


def joined_text(
    content: str | list[ContentPart], field: str, newest: bool = False, attachments: Attachments = TEXT_ONLY
) -> str:
    """The text of a message's content, with a mark for each image, and without its reasoning."""
    if isinstance(content, str):
        return content
    said = [(index, part) for index, part in enumerate(content) if part.type not in _REASONING_PARTS]
    return join_parts(_part_text(part, f"{field}[{index}]", newest, attachments) for index, part in said)


def _part_text(part: ContentPart, field: str, newest: bool, attachments: Attachments) -> str:
    if part.type in _IMAGE_PARTS:
        url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
        return attachments.image(url, part.type, field, newest)
    if part.type == "refusal" and part.refusal is not None:
        return part.refusal
    if part.type not in _TEXT_PARTS:
        return unreadable(part.type, field, newest)
    if part.text is None:
        raise InvalidRequest(f"`{field}.text` is missing.", f"{field}.text")
    return part.text
