"""Chat messages as OpenAI's clients send them, and their conversion to the `ChatMessage` that a template reads."""

from typing import Any, Literal

from msgspec import UNSET, Struct

from ...core.errors import InvalidRequest, Unsupported
from ...structured.parsing.values import decode
from ...text.chat_template import ChatMessage, PastCall, PastFunction

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_THOUGHTS = ("thinking", "reasoning")


class ContentPart(Struct, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None  # vLLM's clients send a string, and Mistral's a list


class ReasoningDetail(Struct, frozen=True):
    """An entry of OpenRouter's `reasoning_details` or of LiteLLM's `thinking_blocks`. An encrypted one has no text."""

    text: str | None = None
    summary: str | None = None
    thinking: str | None = None


class FunctionCall(Struct, frozen=True):
    name: str
    arguments: str | None = None


class ToolCall(Struct, frozen=True):
    function: FunctionCall
    id: str | None = None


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

    def chat_message(self, field: str) -> ChatMessage:
        """Converts the message. `field` is its path in the body, for errors."""
        calls = [past_call(call.id, call.function) for call in self.tool_calls or []]
        calls += [past_call(None, self.function_call)] if self.function_call and not calls else []
        if calls and self.role != "assistant":
            raise InvalidRequest(f"`{field}` has calls, which only an assistant's message may have.", field)
        if self.audio is not None:
            raise Unsupported(f"`{field}` has audio, but this model takes only text.", f"{field}.audio")
        return ChatMessage(
            role="tool" if self.role == "function" else self.role,
            content="\n".join(filter(None, [self._text(f"{field}.content"), self.refusal])),
            name=self.name,
            reasoning_content=self._reasoning(f"{field}.content") or None,
            tool_calls=calls or None,
            tool_call_id=self.tool_call_id,
        )

    def _text(self, field: str) -> str:
        if self.content is None and self.role != "assistant":
            raise InvalidRequest(f"`{field}` is missing. Only an assistant's message may have none.", field)
        return joined_text(self.content or "", field)

    def _reasoning(self, field: str) -> str:
        """The reasoning, from the first of the places where clients put it. Some fill in several."""
        details = self.reasoning_details or self.thinking_blocks or ()
        parts = [part for part in self.content if part.type in _THOUGHTS] if isinstance(self.content, list) else []
        return (
            self.reasoning_content
            or self.reasoning
            or "".join(detail.text or detail.summary or detail.thinking or "" for detail in details)
            or "\n".join(joined_text(part.thinking or part.text or "", field) for part in parts)
        )


def joined_text(content: str | list[ContentPart], field: str) -> str:
    """The text of a message's content, with its parts joined by newlines. A part that is not text is refused."""
    if isinstance(content, str):
        return content
    said = [(index, part) for index, part in enumerate(content) if part.type not in _THOUGHTS]
    return "\n".join(_part_text(part, f"{field}[{index}]") for index, part in said)


def _part_text(part: ContentPart, field: str) -> str:
    if part.type == "refusal" and part.refusal is not None:
        return part.refusal
    if part.type not in _TEXT_PARTS:
        raise Unsupported(f"`{field}` is of type {part.type!r}, but this model takes only text.", field)
    if part.text is None:
        raise InvalidRequest(f"`{field}.text` is missing.", f"{field}.text")
    return part.text


def past_call(call_id: str | None, function: FunctionCall) -> PastCall:
    """Converts a tool call in the history, with its arguments parsed.

    A client may send back a malformed or cut-off call. Templates need an object, so such arguments are wrapped in one.
    """
    arguments = decode(function.arguments or "{}")
    if arguments is UNSET:
        arguments = {"invalid_json": function.arguments}
    return PastCall(call_id, PastFunction(function.name, arguments))
