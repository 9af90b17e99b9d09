"""Chooses the fewest repairs with which a template renders the whole of a conversation.

What a template refuses or drops depends on the order of the roles, in ways that no list of capabilities could cover. So
the template is probed with a copy of the conversation that has a sentinel in place of each text, and must render them
all.
"""

import enum
import itertools
from collections.abc import Collection

from msgspec.structs import replace

from ...core.errors import InvalidRequest
from ...core.tools import Tool
from ...structured.parsing.formats import ToolCallFormat
from ...text.chat_template import ChatMessage, ChatTemplate, PastCall, PastFunction, sentinel
from .history import with_history, with_tool_prompt
from .messages import (
    inline_late_instructions,
    merged,
    one_answer_each,
    opened_by_user,
    system_in_user_message,
    text_before_finished_calls,
    with_speakers,
    without_empty_messages,
)
from .results import ID_CHARS, orphans_as_user_messages, paired, with_short_ids

_ANY_TOOL = Tool.of(f"f{sentinel(0)}", "F", {"type": "object", "properties": {"x": {"type": "string"}}}, False).spec


class Repair(enum.Enum):
    """A change to a conversation that some templates need. They are tried in this order, the mildest first."""

    INLINE_LATE_INSTRUCTIONS = enum.auto()
    SHORT_IDS = enum.auto()
    USER_FIRST = enum.auto()
    NO_EMPTY_MESSAGES = enum.auto()
    ORPHANS_AS_USER_MESSAGES = enum.auto()
    TEXT_BEFORE_FINISHED_CALLS = enum.auto()
    TEXT_BEFORE_CALLS = enum.auto()
    ONE_ANSWER_EACH = enum.auto()
    SYSTEM_IN_USER_MESSAGE = enum.auto()
    CALLS_AS_TEXT = enum.auto()


def fit_to_template(
    messages: list[ChatMessage], tools: list[Tool], template: ChatTemplate, call_format: ToolCallFormat, field: str
) -> list[ChatMessage]:
    """Returns the messages in a form that the template renders whole, with a tool prompt if it lists no tools.

    Repairs are added in order until the probe passes, and then each earlier one is dropped if the probe passes without
    it.
    """
    messages = paired(messages if template.caps.names else with_speakers(messages))
    listed = [_ANY_TOOL] if tools and template.caps.tools else None

    def whole(repairs: Collection[Repair]) -> list[ChatMessage] | None:
        form = _repaired(messages, tools, template, call_format, repairs)
        misread = form[0].role != "user" and not template.caps.assistant_first and opened_by_user(form) != form
        return form if not (listed and misread) and template.probe(_with_sentinels(form), listed) == "shown" else None

    repairs: list[Repair] = []
    while (form := whole(repairs)) is None:
        if len(repairs) < len(Repair):
            repairs.append(list(Repair)[len(repairs)])
        elif template.probe(_with_sentinels([ChatMessage("user", "Hi")]), None) == "shown":
            raise InvalidRequest(
                f"The model's chat template would refuse or leave out a part of the `{field}`, in any form. "
                "Send fewer messages, or serve the model with another --chat-template.",
                field,
            )
        else:  # the template alters text or needs variables, so probing it tells nothing
            return _repaired(messages, tools, template, call_format, ())
    for repair in repairs[-2::-1]:
        fewer = [each for each in repairs if each is not repair]
        if (milder := whole(fewer)) is not None:
            repairs, form = fewer, milder
    return form


def _repaired(
    messages: list[ChatMessage],
    tools: list[Tool],
    template: ChatTemplate,
    call_format: ToolCallFormat,
    repairs: Collection[Repair],
) -> list[ChatMessage]:
    """Applies `repairs` to the messages, along with the changes that the template's capabilities always call for."""
    caps = template.caps
    if Repair.TEXT_BEFORE_CALLS in repairs:
        caps = replace(caps, text_with_calls=False)
    if Repair.CALLS_AS_TEXT in repairs:
        caps = replace(caps, arguments=None, results=False, parallel=True, text_with_calls=True)
    if Repair.INLINE_LATE_INSTRUCTIONS in repairs:
        first, *rest = messages = inline_late_instructions(messages)
        if first.role == "system" and not caps.system:
            messages = merged([replace(first, role="user"), *rest])
    if Repair.ORPHANS_AS_USER_MESSAGES in repairs:
        messages = orphans_as_user_messages(messages)
    if Repair.TEXT_BEFORE_FINISHED_CALLS in repairs:
        messages = text_before_finished_calls(messages)
    messages = with_history(messages, caps, call_format)
    if tools and not caps.tools:
        messages = with_tool_prompt(messages, tools, caps, call_format)
    if Repair.SHORT_IDS in repairs:
        messages = with_short_ids(messages)
    if Repair.USER_FIRST in repairs:
        messages = opened_by_user(messages)
    if Repair.ONE_ANSWER_EACH in repairs:
        messages = one_answer_each(messages)
    if Repair.SYSTEM_IN_USER_MESSAGE in repairs:
        messages = system_in_user_message(messages, caps.system_last)
    return without_empty_messages(messages) if Repair.NO_EMPTY_MESSAGES in repairs else messages


def _with_sentinels(messages: list[ChatMessage]) -> list[ChatMessage]:
    """A probe for the messages: the same roles, calls and pairing of ids, with a sentinel in place of each text.

    Reasoning gets no sentinel, since a template may drop it.
    """
    sentinels = map(str, map(sentinel, itertools.count(1)))
    numbers: dict[str, int] = {}

    def numbered(id: str | None) -> str | None:
        return id and str(numbers.setdefault(id, len(numbers))).zfill(ID_CHARS + (len(id) != ID_CHARS))

    def probe_call(call: PastCall) -> PastCall:
        value, encoded = next(sentinels), isinstance(call.function.arguments, str)
        return PastCall(numbered(call.id), PastFunction("f", f'{{"x": "{value}"}}' if encoded else {"x": value}))

    return [
        ChatMessage(
            message.role,
            message.content and next(sentinels),
            message.name and "f",
            message.reasoning_content and "Hm.",
            message.tool_calls and [probe_call(call) for call in message.tool_calls],
            numbered(message.tool_call_id),
        )
        for message in messages
    ]
