"""Keeps each tool result with its call. APIs pair the two by id, but most templates show no ids and go by position."""

import hashlib
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

from msgspec.structs import replace

from ...text.chat_template import ChatMessage
from .messages import joined, merged

ID_CHARS = 9
"""The length of a call's id in Mistral's templates, which refuse any other."""

_NO_RESULT = "(no result)"


def paired(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Gives every tool call an id, and puts the results in the order of their calls."""
    if not any(message.tool_calls for message in messages):
        return messages
    messages = list(_with_ids(messages))
    return messages if _in_call_order(messages) else orphans_as_user_messages(list(_gathered(messages)))


def with_short_ids(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Replaces each id with nine letters and digits, the same in a call and its result, and in every request."""
    return [
        replace(
            message,
            tool_calls=message.tool_calls and [replace(call, id=_short(call.id)) for call in message.tool_calls],
            tool_call_id=_short(message.tool_call_id) if message.role == "tool" else None,
        )
        for message in messages
    ]


def as_user_message(result: ChatMessage) -> ChatMessage:
    """Turns a tool result into a user message."""
    return ChatMessage("user", f"<tool_response>\n{result.content}\n</tool_response>")


def orphans_as_user_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Turns a result that does not follow its call into a user message, and likewise the results after it."""
    result: list[ChatMessage] = []
    ids: set[str | None] = set()
    for message in messages:
        if message.role == "tool" and message.tool_call_id not in ids:
            # Without the label, Qwen's templates would still take it for a result, and might find no user at all.
            message = ChatMessage("user", f"A tool's result:\n{as_user_message(message).content}")
        if message.role != "tool":
            ids = {call.id for call in message.tool_calls or ()}
        result.append(message)
    runs = itertools.groupby(result, lambda message: message.role == "user")
    return [message for users, run in runs for message in (merged(run) if users else run)]


def one_call_each(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Gives each call a message of its own, followed by its result. The results must be in their calls' order."""
    runs: list[list[ChatMessage]] = []
    for message in messages:
        if runs and message.role == "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    for first, *results in runs:
        calls = first.tool_calls or []
        callers = [
            replace(first, tool_calls=calls[:1] or None),
            *(ChatMessage(first.role, "", tool_calls=[call]) for call in calls[1:]),
        ]
        yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(callers, results)))


def _short(id: str | None) -> str:
    return id if id and len(id) == ID_CHARS else _digest(id or "")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode()).hexdigest()[:ID_CHARS]


def _with_ids(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Gives new ids to a message's calls if any is missing or repeated, and pairs the results with them in order."""
    waiting: dict[str | None, deque[str | None]] = {}  # for an id that a result may have, the calls that it may mean
    answered: set[str | None] = set()
    for number, message in enumerate(messages):
        if calls := message.tool_calls:
            sent = [call.id or None for call in calls]
            if None in sent or len(set(sent)) < len(sent):
                calls = [replace(call, id=_digest(f"{number}.{place}")) for place, call in enumerate(calls)]
            waiting, answered = defaultdict(deque), set()
            for id, call in zip(sent, calls, strict=True):
                for key in {id, None}:
                    waiting[key].append(call.id)
            message = replace(message, tool_calls=calls)
        elif message.role == "tool":
            candidates = waiting.get(message.tool_call_id or None, deque())
            while candidates and candidates[0] in answered:
                candidates.popleft()
            message = replace(message, tool_call_id=candidates[0]) if candidates else message
            answered.add(message.tool_call_id)
        yield message


def _in_call_order(messages: list[ChatMessage]) -> bool:
    """Whether each result has the same position as its call, even if adjacent messages are merged later."""
    known: set[str | None] = set()
    expected: Iterator[str | None] = iter(())
    kinds: set[bool] = set()  # for the results since the latest calls, whether each has the id of any call
    calling = False  # the assistant has made calls, and nobody else has spoken since
    for message in messages:
        if calling and message.tool_calls:
            return False
        calling = message.role == "assistant" and (calling or bool(message.tool_calls))
        if ids := [call.id for call in message.tool_calls or ()]:
            known.update(ids)
            expected = itertools.chain(ids, itertools.repeat(ids[-1]))
            kinds = set()
        elif message.role == "tool":
            place, is_known = next(expected, None), message.tool_call_id in known
            kinds.add(is_known)
            # If no result has a known id, their order is all that pairs them with the calls.
            if (is_known and place != message.tool_call_id) or len(kinds) > 1:
                return False
    return True


def _gathered(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Moves each result to its call. A call with no result gets a note, or the next result would seem to be its own."""
    results: dict[str | None, list[ChatMessage]] = {}  # of the latest call with each id
    exchanges: list[tuple[ChatMessage, dict[str | None, list[ChatMessage]]]] = []
    for message in messages:
        if message.role == "tool" and message.tool_call_id in results:
            results[message.tool_call_id].append(message)
        else:
            exchanges.append((message, {call.id: [] for call in message.tool_calls or ()}))
            results |= exchanges[-1][1]
    for (message, own), following in itertools.zip_longest(exchanges, (message.role for message, _ in exchanges[1:])):
        yield message
        while own and not own[next(reversed(own))] and following != "assistant":
            own.popitem()
        for id, each in own.items():
            first = each[0] if each else ChatMessage("tool", _NO_RESULT, tool_call_id=id)
            yield replace(first, content=joined(result.content for result in [first, *each[1:]]))
