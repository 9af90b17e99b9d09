"""Turns a conversation into a prompt. What a template would lose or refuse is put to it in another form."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .errors import InvalidRequest
from .model import Model
from .parsing.formats import END_THINK, HERMES, THINK, Syntax
from .parsing.parser import Reading, Thinking
from .text.chat_template import INSTRUCTING, Abilities, ChatTemplate, Turn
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
        if turn.role in INSTRUCTING:
            turn = Turn("user" if result and result[-1].role != "system" else "system", turn.content)
        result.append(turn)
    return merged(result)


def render(conversation: Conversation, model: Model, field: str) -> tuple[str, Reading]:
    """The prompt, and what to look for in the answer to it."""
    if (template := model.template_for(conversation.tools is not None)) is None:
        raise InvalidRequest(
            f"{model.name} has no chat template. Use /v1/completions, or serve it with --chat-template.", field
        )
    format, tools, variables = model.call_format or [HERMES], conversation.tools, conversation.variables
    turns = _suited(conversation.turns, template, format[0])
    past_calls = sum(len(turn.tool_calls or ()) for turn in conversation.turns)
    if tools and template.abilities.tools:
        variables = variables | {"tools": [tool.spec_with(template.abilities.needs) for tool in tools.offered]}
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


def _suited(turns: list[Turn], template: ChatTemplate, syntax: Syntax) -> list[Turn]:
    """The turns in a form that the template shows."""
    suited = _with_history(turns, template.abilities, syntax)
    if template.keeps_instructions(suited):
        return suited
    first, *rest = in_place(turns)
    if first.role == "system" and not template.abilities.system:
        first = replace(first, role="user")
    return _with_history(merged([first, *rest]), template.abilities, syntax)


def _with_history(turns: list[Turn], abilities: Abilities, syntax: Syntax) -> list[Turn]:
    result, calls = [], 0
    for turn in turns if abilities.parallel else _one_call_each(turns):
        if turn.tool_calls and turn.content and not abilities.preamble:
            result.append(replace(turn, tool_calls=None))
            turn = Turn(turn.role, "", tool_calls=turn.tool_calls)
        if turn.tool_calls and turn.content and turn.reasoning_content and not abilities.reasoned_preamble:
            turn = replace(turn, content=f"{turn.reasoning_content}\n\n{turn.content}", reasoning_content=None)
        result.append(_with_calls(turn, abilities, syntax, calls) if turn.tool_calls else turn)
        calls += len(turn.tool_calls or ())
    heeded = abilities.results and (abilities.trained or not calls)  # or the model would only repeat its call
    if heeded or all(turn.role != "tool" for turn in turns):
        return result
    return merged(
        Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>") if turn.role == "tool" else turn
        for turn in result
    )


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Each call gets a turn of its own, which its result follows."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and turn.role == "tool":
            runs[-1].append(turn)
        else:
            runs.append([turn])
    for first, *results in runs:
        calls = first.tool_calls or []
        places = {call.id: place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.tool_call_id, len(calls)))
        callers = [
            replace(first, tool_calls=calls[:1] or None),
            *(Turn(first.role, "", tool_calls=[call]) for call in calls[1:]),
        ]
        yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(callers, results)))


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
    if first.role in INSTRUCTING:
        return [replace(first, content=f"{first.content}\n\n{briefing}"), *rest]
    return [*merged([Turn("system" if abilities.system else "user", briefing), first]), *rest]
