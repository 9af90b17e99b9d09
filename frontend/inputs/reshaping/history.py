"""Tool use in a form that a template has room for: past calls and results, and tools that it cannot list itself."""

import json

from msgspec.structs import replace

from ...core.tools import Tool
from ...structured.parsing.formats import ToolCallFormat
from ...text.chat_template import INSTRUCTING, ChatMessage, TemplateCaps
from .results import as_users, one_call_each
from .turns import joined, merged, text_before_calls

_BRIEFING = """\
You can call these functions:

{functions}

To call one, write this, with its name and its arguments:
{example}

The result will be in the next message. If no function is needed, just answer."""


def with_history(turns: list[ChatMessage], abilities: TemplateCaps, syntax: ToolCallFormat) -> list[ChatMessage]:
    """The turns with their calls and results in the form that a template with these abilities shows."""
    if not any(turn.tool_calls or turn.role == "tool" for turn in turns):
        return turns
    turns = turns if abilities.parallel else list(one_call_each(turns))
    result, calls = [], 0
    for turn in turns if abilities.preamble else text_before_calls(turns):
        if turn.tool_calls and turn.content and turn.reasoning_content and not abilities.reasoned_preamble:
            turn = replace(turn, content=joined([turn.reasoning_content, turn.content]), reasoning_content=None)
        result.append(_with_calls(turn, abilities, syntax, calls) if turn.tool_calls else turn)
        calls += len(turn.tool_calls or ())
    heeded = abilities.results and (abilities.trained or not calls)  # or the model would only repeat its call
    if heeded or all(turn.role != "tool" for turn in turns):
        return result
    return merged(as_users(turn) if turn.role == "tool" else turn for turn in result)


def with_briefing(
    turns: list[ChatMessage], tools: list[Tool], abilities: TemplateCaps, syntax: ToolCallFormat
) -> list[ChatMessage]:
    """The turns with a description of the tools, and of how to call them, in the first."""
    briefing = _BRIEFING.format(
        functions="\n".join(json.dumps(tool.spec["function"], ensure_ascii=False) for tool in tools),
        example=syntax.write([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})]).lstrip(),
    )
    first, *rest = turns
    if first.role in INSTRUCTING:
        return [replace(first, content=f"{first.content}\n\n{briefing}"), *rest]
    return [*merged([ChatMessage("system" if abilities.system else "user", briefing), first]), *rest]


def _with_calls(turn: ChatMessage, abilities: TemplateCaps, syntax: ToolCallFormat, first_number: int) -> ChatMessage:
    match abilities.arguments:
        case "object":
            return turn
        case "string":
            return turn.with_encoded_arguments()
        case None:
            calls = [(call.function.name, call.function.arguments) for call in turn.tool_calls or ()]
            written = syntax.write(calls, first_number).lstrip()
            return replace(turn, content=f"{turn.content}\n{written}" if turn.content else written, tool_calls=None)
