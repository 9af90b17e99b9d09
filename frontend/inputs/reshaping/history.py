"""Rewrites past tool calls, their results and the list of tools for a template that cannot render them itself."""

import json

from msgspec.structs import replace

from ...core.tools import Tool
from ...structured.parsing.formats import ToolCallFormat
from ...text.chat_template import INSTRUCTION_ROLES, ChatMessage, TemplateCaps
from .messages import joined, merged, text_before_calls
from .results import as_user_message, one_call_each

_TOOL_PROMPT = """\
You can call these functions:

{functions}

To call one, write this, with its name and its arguments:
{example}

The result will be in the next message. If no function is needed, just answer."""


def with_history(messages: list[ChatMessage], caps: TemplateCaps, call_format: ToolCallFormat) -> list[ChatMessage]:
    """Rewrites the messages' tool calls and results into a form that a template with these `caps` renders."""
    if not any(message.tool_calls or message.role == "tool" for message in messages):
        return messages
    messages = messages if caps.parallel else list(one_call_each(messages))
    result, calls = [], 0
    for message in messages if caps.text_with_calls else text_before_calls(messages):
        if message.tool_calls and message.content and message.reasoning_content and not caps.reasoning_with_calls:
            message = replace(
                message, content=joined([message.reasoning_content, message.content]), reasoning_content=None
            )
        result.append(_with_calls(message, caps, call_format, calls) if message.tool_calls else message)
        calls += len(message.tool_calls or ())
    # A model that has not learnt the `tool` role ignores a result in it, and repeats its call.
    keeps_tool_role = caps.results and (caps.knows_tools or not calls)
    if keeps_tool_role or all(message.role != "tool" for message in messages):
        return result
    return merged(as_user_message(message) if message.role == "tool" else message for message in result)


def with_tool_prompt(
    messages: list[ChatMessage], tools: list[Tool], caps: TemplateCaps, call_format: ToolCallFormat
) -> list[ChatMessage]:
    """Adds to the first message a description of the tools and of how to call them."""
    tool_prompt = _TOOL_PROMPT.format(
        functions="\n".join(json.dumps(tool.spec["function"], ensure_ascii=False) for tool in tools),
        example=call_format.write([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})]).lstrip(),
    )
    first, *rest = messages
    if first.role in INSTRUCTION_ROLES:
        return [replace(first, content=f"{first.content}\n\n{tool_prompt}"), *rest]
    return [*merged([ChatMessage("system" if caps.system else "user", tool_prompt), first]), *rest]


def _with_calls(
    message: ChatMessage, caps: TemplateCaps, call_format: ToolCallFormat, first_number: int
) -> ChatMessage:
    """Puts a message's calls in the form that the template takes: with object or string arguments, or as text."""
    match caps.arguments:
        case "object":
            return message
        case "string":
            return message.with_encoded_arguments()
        case None:
            calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
            written = call_format.write(calls, first_number).lstrip()
            return replace(
                message, content=f"{message.content}\n{written}" if message.content else written, tool_calls=None
            )
