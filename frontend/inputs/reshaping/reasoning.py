"""Gives a tool loop's reasoning to a template that reads reasoning only from the assistant's text.

OLMo 3 Think and LFM2 expect it there, between the model's tags. The templates of DeepSeek-R1, V3.1, V3.2-Exp and
Gemma 4's first revision drop reasoning even within a tool loop.
"""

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
        _inlined(message, format)
        if index >= last_user
        and message.tool_calls
        and message.reasoning_content
        and format.closing not in message.content
        and _reads_inline(template, call_format, format)
        else message
        for index, message in enumerate(messages)
    ]


def _inlined(message: ChatMessage, format: ReasoningFormat) -> ChatMessage:
    content = f"{format.opening}{message.reasoning_content}{format.closing}{message.content}"
    return replace(message, content=content, reasoning_content=None)


@functools.lru_cache(maxsize=64)
def _reads_inline(template: ChatTemplate, call_format: ToolCallFormat, format: ReasoningFormat) -> bool:
    """Whether a template shows a call's reasoning if it is in the text, and only then. It is found by probing.

    Other templates read the reasoning from its field, write tags of their own there, or cut it out of the text.
    """

    def step(call_id: str, thought: str | None, result: str) -> tuple[ChatMessage, ChatMessage]:
        calls = [PastCall(call_id, PastFunction("f", {"x": "y"}))]
        caller = ChatMessage("assistant", "", reasoning_content=thought, tool_calls=calls)
        return caller, ChatMessage("tool", result, name="f", tool_call_id=call_id)

    def after_question(*messages: ChatMessage) -> str:
        fitted = fit_to_template([ChatMessage("user", _QUESTION), *messages], [], template, call_format, "messages")
        return template.render(fitted, {"add_generation_prompt": True}).partition(_QUESTION)[2].partition(_RESULT)[0]

    first = step("a" * 9, None, "OK")  # some templates show the text of the first call only
    caller, result = step("b" * 9, _THOUGHT, _RESULT)
    try:
        by_field, inline = (
            after_question(*first, caller, result),
            after_question(*first, _inlined(caller, format), result),
        )
    except InvalidRequest:
        return False
    before, kept, after = inline.partition(_inlined(caller, format).content.strip())
    only_adds_it = bool(kept) and "".join((before + after).split()) == "".join(by_field.split())
    return only_adds_it and format.opening not in by_field and format.closing not in by_field
