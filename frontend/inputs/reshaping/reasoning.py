"""Gives a tool loop's reasoning to a template that reads reasoning only from the assistant's text."""

import functools

from msgspec.structs import replace

from ...core.errors import InvalidRequest
from ...structured.parsing.formats import ReasoningFormat, ToolCallFormat
from ...text.chat_template import ChatMessage, ChatTemplate, PastCall, PastFunction, sentinel
from .repairs import fit_to_template

_QUESTION, _THOUGHT, _RESULT = (str(sentinel(number)) for number in range(3))


def with_inline_reasoning(
    messages: list[ChatMessage], template: ChatTemplate, call_format: ToolCallFormat, format: ReasoningFormat
) -> list[ChatMessage]:
    """Moves the reasoning of each call since the last user message into its text, if the template takes it only so."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    return [
        _inlined(message, tags)
        if index >= last_user
        and message.tool_calls
        and message.reasoning_content
        and format.closing not in message.content
        and (tags := _inline_tags(template, call_format, format))
        else message
        for index, message in enumerate(messages)
    ]


def _inlined(message: ChatMessage, tags: tuple[str, str]) -> ChatMessage:
    opening, closing = tags
    return replace(
        message, content=f"{opening}{message.reasoning_content}{closing}{message.content}", reasoning_content=None
    )


@functools.lru_cache(maxsize=64)
def _inline_tags(
    template: ChatTemplate, call_format: ToolCallFormat, format: ReasoningFormat
) -> tuple[str, str] | None:
    """The texts to put around the reasoning before a call, found by probing.

    None if the template reads the reasoning from its field, writes tags of its own there, or cuts it out of the text.
    """
    ask, result = ChatMessage("user", _QUESTION), ChatMessage("tool", _RESULT, name="f", tool_call_id="a" * 9)
    call = PastCall(result.tool_call_id, PastFunction("f", {"x": "y"}))
    caller = ChatMessage("assistant", "", reasoning_content=_THOUGHT, tool_calls=[call])

    def after_question(*messages: ChatMessage) -> str:
        fitted = fit_to_template([ask, *messages], [], template, call_format, "messages")
        return template.render(fitted, {"add_generation_prompt": True}).partition(_QUESTION)[2].partition(_RESULT)[0]

    try:
        on_own_line = after_question().endswith(f"{format.opening}\n")
        tags = (f"{format.opening}\n", f"\n{format.closing}\n\n") if on_own_line else (format.opening, format.closing)
        by_field, inline = after_question(caller, result), after_question(_inlined(caller, tags), result)
    except InvalidRequest:
        return None
    before, kept, after = inline.partition(_THOUGHT.join(tags).strip())
    only_adds_it = kept and "".join((before + after).split()) == "".join(by_field.split())
    return tags if only_adds_it and format.opening not in by_field and format.closing not in by_field else None
