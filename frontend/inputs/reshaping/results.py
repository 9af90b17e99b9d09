"""Keeps each result with its call. APIs bind the two by id, but most templates show no ids, and bind them by place."""

import hashlib
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

from msgspec.structs import replace

from ...text.chat_template import ChatMessage
from .turns import joined, merged

ID_CHARS = 9
"""Mistral's templates refuse an id of any other length."""

_NO_RESULT = "(no result)"


def paired(turns: list[ChatMessage]) -> list[ChatMessage]:
    """The turns with an id for every call, and with results in the order of their calls."""
    if not any(turn.tool_calls for turn in turns):
        return turns
    turns = list(_with_ids(turns))
    return turns if _in_call_order(turns) else strays_as_users(list(_gathered(turns)))


def with_short_ids(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Each id becomes nine letters and digits, the same in a call and its result, and in every request."""
    return [
        replace(
            turn,
            tool_calls=turn.tool_calls and [replace(call, id=_short(call.id)) for call in turn.tool_calls],
            tool_call_id=_short(turn.tool_call_id) if turn.role == "tool" else None,
        )
        for turn in turns
    ]


def as_users(result: ChatMessage) -> ChatMessage:
    return ChatMessage("user", f"<tool_response>\n{result.content}\n</tool_response>")


def strays_as_users(turns: list[ChatMessage]) -> list[ChatMessage]:
    """A result that does not follow its call becomes the user's, and so do the other results after it."""
    result: list[ChatMessage] = []
    ids: set[str | None] = set()
    for turn in turns:
        if turn.role == "tool" and turn.tool_call_id not in ids:
            # Without the label, Qwen's templates would still take it for a result, and might find no user at all.
            turn = ChatMessage("user", f"A tool's result:\n{as_users(turn).content}")
        if turn.role != "tool":
            ids = {call.id for call in turn.tool_calls or ()}
        result.append(turn)
    runs = itertools.groupby(result, lambda turn: turn.role == "user")
    return [turn for users, run in runs for turn in (merged(run) if users else run)]


def one_call_each(turns: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Gives each call a turn of its own, which its result follows. The results must be in their calls' order."""
    runs: list[list[ChatMessage]] = []
    for turn in turns:
        if runs and turn.role == "tool":
            runs[-1].append(turn)
        else:
            runs.append([turn])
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


def _with_ids(turns: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Where ids are missing, or repeated within a turn, calls get new ones, and results take them in order."""
    waiting: dict[str | None, deque[str | None]] = {}  # for an id that a result may have, the calls that it may mean
    answered: set[str | None] = set()
    for number, turn in enumerate(turns):
        if calls := turn.tool_calls:
            sent = [call.id or None for call in calls]
            if None in sent or len(set(sent)) < len(sent):
                calls = [replace(call, id=_digest(f"{number}.{place}")) for place, call in enumerate(calls)]
            waiting, answered = defaultdict(deque), set()
            for id, call in zip(sent, calls, strict=True):
                for key in {id, None}:
                    waiting[key].append(call.id)
            turn = replace(turn, tool_calls=calls)
        elif turn.role == "tool":
            candidates = waiting.get(turn.tool_call_id or None, deque())
            while candidates and candidates[0] in answered:
                candidates.popleft()
            turn = replace(turn, tool_call_id=candidates[0]) if candidates else turn
            answered.add(turn.tool_call_id)
        yield turn


def _in_call_order(turns: list[ChatMessage]) -> bool:
    """Whether each result's place after the latest calls is that of its own call, even if neighbours are merged."""
    known: set[str | None] = set()
    expected: Iterator[str | None] = iter(())
    calling = False  # the assistant has made calls, and nobody else has spoken since
    for turn in turns:
        if calling and turn.tool_calls:
            return False
        calling = turn.role == "assistant" and (calling or bool(turn.tool_calls))
        if ids := [call.id for call in turn.tool_calls or ()]:
            known.update(ids)
            expected = itertools.chain(ids, itertools.repeat(ids[-1]))
        elif turn.role == "tool" and next(expected, None) != turn.tool_call_id and turn.tool_call_id in known:
            return False
    return True


def _gathered(turns: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Moves each result to its call. A call without one gets a note, or else the next result would seem its own."""
    results: dict[str | None, list[ChatMessage]] = {}  # of the latest call with each id
    exchanges: list[tuple[ChatMessage, dict[str | None, list[ChatMessage]]]] = []
    for turn in turns:
        if turn.role == "tool" and turn.tool_call_id in results:
            results[turn.tool_call_id].append(turn)
        else:
            exchanges.append((turn, {call.id: [] for call in turn.tool_calls or ()}))
            results |= exchanges[-1][1]
    for (turn, own), following in itertools.zip_longest(exchanges, (turn.role for turn, _ in exchanges[1:])):
        yield turn
        while own and not own[next(reversed(own))] and following != "assistant":
            own.popitem()
        for id, each in own.items():
            first = each[0] if each else ChatMessage("tool", _NO_RESULT, tool_call_id=id)
            yield replace(first, content=joined(result.content for result in [first, *each[1:]]))
