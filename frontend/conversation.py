"""Turns a conversation into a prompt. What a template would lose of tools, calls and results is put to it as text."""

import json
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .errors import InvalidRequest
from .model import Model
from .parsing.formats import END_THINK, HERMES, THINK, Syntax
from .parsing.parser import Reading, Thinking
from .text.chat_template import Abilities, Turn
from .tools import Tool, Toolset

_BRIEFING = """\
You can call these functions:

{functions}

To call one, write this, with its name and its arguments:
{example}

The result will be in the next message. If no function is needed, just answer."""


class Conversation(Struct, frozen=True):
    turns: list[Turn]
    variables: dict[str, Any]  # for the template
    tools: Toolset | None = None


def thinking_switches(on: bool) -> dict[str, Any]:
    """Templates have one of two names for it."""
    return {"enable_thinking": on, "thinking": on}


def template_variables(effort: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """Most templates know no effort, but only whether to think."""
    thinking = {"reasoning_effort": effort, **thinking_switches(effort != "none")} if effort else {}
    return {"add_generation_prompt": True, **thinking, **given}


def merged(turns: Iterable[Turn]) -> list[Turn]:
    """Makes neighbours with one role into one turn, since many templates insist that roles alternate."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and runs[-1][0].role == turn.role != "tool":
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [
        replace(
            run[0],
            content="\n\n".join(turn.content for turn in run if turn.content),
            reasoning_content="\n\n".join(turn.reasoning_content for turn in run if turn.reasoning_content) or None,
            tool_calls=[call for turn in run for call in turn.tool_calls or ()] or None,
        )
        for run in runs
    ]


def in_place(turns: Iterable[Turn]) -> list[Turn]:
    """Late instructions become the user's: some templates refuse them, and moving them up would spoil the cache."""
    result: list[Turn] = []
    for turn in turns:
        if turn.role in ("system", "developer"):
            turn = Turn("user" if result and result[-1].role != "system" else "system", turn.content)
        result.append(turn)
    return merged(result)


def render(conversation: Conversation, model: Model, field: str) -> tuple[str, Reading]:
    """The prompt, and what to look for in the answer to it."""
    if (template := model.chat_template) is None:
        raise InvalidRequest(
            f"{model.name} has no chat template. Use /v1/completions, or serve it with --chat-template.", field
        )
    format, tools, variables = model.call_format or [HERMES], conversation.tools, conversation.variables
    turns, past_calls = _with_history(conversation.turns, template.abilities, format[0])
    if tools and template.abilities.tools:
        variables = variables | {"tools": [tool.spec for tool in tools.offered]}
    elif tools:
        turns = _with_briefing(turns, tools.offered, template.abilities, format[0])
    prompt = template.render(turns, variables, field)
    parsed = tools if tools and (model.call_format or tools.constrained) else None
    return prompt, Reading(_thinking(prompt, variables, model), parsed, format, past_calls)


def _thinking(prompt: str, variables: dict[str, Any], model: Model) -> Thinking | None:
    ending = prompt.rstrip()
    if (format := model.think_format) is None or ending.endswith(END_THINK):
        return None
    begun = ending.endswith(THINK) or (format.starts_inside and variables.get("enable_thinking") is not False)
    return Thinking(format, begun, stands_in=variables.get("force_nonempty_content") is True)


def _with_history(turns: list[Turn], abilities: Abilities, syntax: Syntax) -> tuple[list[Turn], int]:
    """The turns in a form that the template shows, and how many calls they have."""
    result, calls = [], 0
    for turn in turns:
        result.append(_with_calls(turn, abilities, syntax, calls) if turn.tool_calls else turn)
        calls += len(turn.tool_calls or ())
    heeded = abilities.results and (abilities.trained or not calls)  # or the model would only repeat its call
    if heeded or all(turn.role != "tool" for turn in turns):
        return result, calls
    return merged(
        Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>") if turn.role == "tool" else turn
        for turn in result
    ), calls


def _with_calls(turn: Turn, abilities: Abilities, syntax: Syntax, first_number: int) -> Turn:
    match abilities.arguments:
        case "object":
            return turn
        case "string":
            return turn.with_encoded_arguments()
        case None:
            calls = [(call.function.name, call.function.arguments) for call in turn.tool_calls or ()]
            written = syntax.write(calls, first_number).lstrip()
            return replace(turn, content=f"{turn.content}\n{written}" if turn.content else written, tool_calls=None)


def _with_briefing(turns: list[Turn], tools: list[Tool], abilities: Abilities, syntax: Syntax) -> list[Turn]:
    briefing = _BRIEFING.format(
        functions="\n".join(json.dumps(tool.spec["function"], ensure_ascii=False) for tool in tools),
        example=syntax.write([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})]).lstrip(),
    )
    first, *rest = turns
    if first.role in ("system", "developer"):
        return [replace(first, content=f"{first.content}\n\n{briefing}"), *rest]
    return [*merged([Turn("system" if abilities.system else "user", briefing), first]), *rest]
