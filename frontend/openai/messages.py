"""Chat messages as clients send them, and how each becomes a turn that a template can read."""

from typing import Literal

from msgspec import UNSET, Struct

from ..errors import InvalidRequest, Unsupported
from ..parsing.values import decode
from ..text.chat_template import PastCall, PastFunction, Turn

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class ContentPart(Struct, frozen=True):
    type: str
    text: str | None = None


class FunctionCall(Struct, frozen=True):
    name: str
    arguments: str | None = None


class ToolCall(Struct, frozen=True):
    function: FunctionCall
    id: str | None = None


class Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def turn(self, field: str) -> Turn:
        """`field` is this message's place in the body, for errors."""
        calls = [past_call(call.id, call.function) for call in self.tool_calls or []]
        return Turn(
            role=self.role,
            content=self._text(f"{field}.content"),
            name=self.name,
            reasoning_content=self.reasoning_content or self.reasoning,
            tool_calls=calls or None,
            tool_call_id=self.tool_call_id,
        )

    def _text(self, field: str) -> str:
        if self.content is None and self.role != "assistant":
            raise InvalidRequest(f"`{field}` is missing. Only an assistant's message may have none.", field)
        return joined_text(self.content or "", field)


def joined_text(content: str | list[ContentPart], field: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_part_text(part, f"{field}[{index}]") for index, part in enumerate(content))


def _part_text(part: ContentPart, field: str) -> str:
    if part.type not in _TEXT_PARTS:
        raise Unsupported(f"`{field}` is of type {part.type!r}, but this model takes only text.", field)
    if part.text is None:
        raise InvalidRequest(f"`{field}.text` is missing.", f"{field}.text")
    return part.text


def past_call(call_id: str | None, function: FunctionCall) -> PastCall:
    """A broken or cut-off call comes back like any other. Templates need an object, so its text is put in one."""
    arguments = decode(function.arguments or "{}")
    if arguments is UNSET:
        arguments = {"invalid_json": function.arguments}
    return PastCall(call_id, PastFunction(function.name, arguments))
