"""Chooses the fewest repairs with which a template shows the whole of a conversation.

What a template refuses or drops depends on the order of the roles, in ways that no list of abilities could cover. So
it is tried on a copy of the conversation that has a mark in the place of each text, and must show every mark.
"""

import enum
import itertools
from collections.abc import Collection

from msgspec.structs import replace

from ...core.errors import InvalidRequest
from ...core.tools import Tool
from ...structured.parsing.formats import ToolCallFormat
from ...text.chat_template import ChatMessage, ChatTemplate, PastCall, PastFunction, mark
from .history import with_briefing, with_history
from .results import ID_CHARS, paired, strays_as_users, with_short_ids
from .turns import (
    in_place,
    merged,
    one_answer_each,
    opened_by_user,
    system_in_user_turn,
    text_before_finished_calls,
    with_speakers,
    without_empty_turns,
)

_ANY_TOOL = Tool.of(f"f{mark(0)}", "F", {"type": "object", "properties": {"x": {"type": "string"}}}, False).spec


class Repair(enum.Enum):
    """In the order in which they are tried, from the mildest."""

    IN_PLACE = enum.auto()
    SHORT_IDS = enum.auto()
    USER_FIRST = enum.auto()
    NO_EMPTY_TURNS = enum.auto()
    STRAYS_AS_USERS = enum.auto()
    TEXT_BEFORE_FINISHED_CALLS = enum.auto()
    TEXT_BEFORE_CALLS = enum.auto()
    ONE_ANSWER_EACH = enum.auto()
    SYSTEM_IN_USER_TURN = enum.auto()
    CALLS_AS_TEXT = enum.auto()


def suited(
    turns: list[ChatMessage], tools: list[Tool], template: ChatTemplate, syntax: ToolCallFormat, field: str
) -> list[ChatMessage]:
    """The turns in a form that the template shows whole. They describe the tools too, if the template does not."""
    turns = paired(turns if template.abilities.names else with_speakers(turns))
    listed = [_ANY_TOOL] if tools and template.abilities.tools else None

    def whole(repairs: Collection[Repair]) -> list[ChatMessage] | None:
        form = _repaired(turns, tools, template, syntax, repairs)
        misread = form[0].role != "user" and not template.abilities.greeting and opened_by_user(form) != form
        return form if not (listed and misread) and template.treats(_marked(form), listed) == "shown" else None

    repairs: list[Repair] = []
    while (form := whole(repairs)) is None:
        if len(repairs) < len(Repair):
            repairs.append(list(Repair)[len(repairs)])
        elif template.treats(_marked([ChatMessage("user", "Hi")]), None) == "shown":
            raise InvalidRequest(
                f"The model's chat template would refuse or leave out a part of the `{field}`, in any form. "
                "Send fewer messages, or serve the model with another --chat-template.",
                field,
            )
        else:  # it alters text or needs variables, so marks tell nothing
            return _repaired(turns, tools, template, syntax, ())
    for repair in repairs[-2::-1]:
        fewer = [each for each in repairs if each is not repair]
        if (milder := whole(fewer)) is not None:
            repairs, form = fewer, milder
    return form


def _repaired(
    turns: list[ChatMessage],
    tools: list[Tool],
    template: ChatTemplate,
    syntax: ToolCallFormat,
    repairs: Collection[Repair],
) -> list[ChatMessage]:
    abilities = template.abilities
    if Repair.TEXT_BEFORE_CALLS in repairs:
        abilities = replace(abilities, preamble=False)
    if Repair.CALLS_AS_TEXT in repairs:
        abilities = replace(abilities, arguments=None, results=False, parallel=True, preamble=True)
    if Repair.IN_PLACE in repairs:
        first, *rest = turns = in_place(turns)
        if first.role == "system" and not abilities.system:
            turns = merged([replace(first, role="user"), *rest])
    if Repair.STRAYS_AS_USERS in repairs:
        turns = strays_as_users(turns)
    if Repair.TEXT_BEFORE_FINISHED_CALLS in repairs:
        turns = text_before_finished_calls(turns)
    turns = with_history(turns, abilities, syntax)
    if tools and not abilities.tools:
        turns = with_briefing(turns, tools, abilities, syntax)
    if Repair.SHORT_IDS in repairs:
        turns = with_short_ids(turns)
    if Repair.USER_FIRST in repairs:
        turns = opened_by_user(turns)
    if Repair.ONE_ANSWER_EACH in repairs:
        turns = one_answer_each(turns)
    if Repair.SYSTEM_IN_USER_TURN in repairs:
        turns = system_in_user_turn(turns, abilities.system_last)
    return without_empty_turns(turns) if Repair.NO_EMPTY_TURNS in repairs else turns


def _marked(turns: list[ChatMessage]) -> list[ChatMessage]:
    """The same roles, calls and pairs of ids, with a mark for each text. Reasoning gets none, and may be dropped."""
    marks = map(str, map(mark, itertools.count(1)))
    numbers: dict[str, int] = {}

    def numbered(id: str | None) -> str | None:
        return id and str(numbers.setdefault(id, len(numbers))).zfill(ID_CHARS + (len(id) != ID_CHARS))

    def marked_call(call: PastCall) -> PastCall:
        value, encoded = next(marks), isinstance(call.function.arguments, str)
        return PastCall(numbered(call.id), PastFunction("f", f'{{"x": "{value}"}}' if encoded else {"x": value}))

    return [
        ChatMessage(
            turn.role,
            turn.content and next(marks),
            turn.name and "f",
            turn.reasoning_content and "Hm.",
            turn.tool_calls and [marked_call(call) for call in turn.tool_calls],
            numbered(turn.tool_call_id),
        )
        for turn in turns
    ]
