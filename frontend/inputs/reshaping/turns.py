"""Changes to the roles and the order of turns, each for templates that insist on something. All take linear time."""

import itertools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ...text.chat_template import INSTRUCTING, ChatMessage

_NOTHING_SAID = "..."


def joined(texts: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, texts))


def merged(turns: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Makes neighbours with one role into one turn, since many templates insist that roles alternate."""
    runs: list[list[ChatMessage]] = []
    for turn in turns:
        if runs and runs[-1][0].role == turn.role != "tool":
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [
        replace(
            run[0],
            content=joined(turn.content for turn in with_speakers(run)),
            reasoning_content=joined(turn.reasoning_content for turn in run) or None,
            tool_calls=[call for turn in run for call in turn.tool_calls or ()] or None,
        )
        if len(run) > 1
        else run[0]
        for run in runs
    ]


def with_speakers(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Where one role has several names, each text starts with its speaker's, so that the model can tell them apart."""
    names: dict[str, set[str]] = {}
    for turn in turns:
        if turn.name and turn.role != "tool":
            names.setdefault(turn.role, set()).add(turn.name)
    return [
        replace(turn, content=f"{turn.name}: {turn.content}", name=None)
        if turn.name and turn.content and len(names.get(turn.role, ())) > 1
        else turn
        for turn in turns
    ]


def in_place(turns: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Late instructions become the user's: some templates refuse them, and moving them up would spoil the cache.

    After a result they join that result. A user's turn there would count as a new question, and templates drop the
    reasoning that came before one.
    """
    result: list[ChatMessage] = []
    for instructing, run in itertools.groupby(turns, lambda turn: turn.role in INSTRUCTING):
        if not instructing:
            result += run
        elif result and result[-1].role == "tool":
            result[-1] = replace(result[-1], content=joined(turn.content for turn in [result[-1], *run]))
        else:
            role = "user" if result else "system"
            result += [ChatMessage(role, turn.content) for turn in run]
    return merged(result)


def opened_by_user(turns: list[ChatMessage]) -> list[ChatMessage]:
    """If no user speaks first, the opening instructions become the user's, or else an empty user's turn is added."""
    instructions = list(itertools.takewhile(lambda turn: turn.role in INSTRUCTING, turns))
    rest = turns[len(instructions) :]
    if rest and rest[0].role == "user":
        return turns
    return [ChatMessage("user", joined(turn.content for turn in instructions)), *rest]


def system_in_user_turn(turns: list[ChatMessage], last: bool) -> list[ChatMessage]:
    """Moves an opening system message to the start of the first user's turn, or of the `last`."""
    system, *rest = turns
    users = [index for index, turn in enumerate(rest) if turn.role == "user"]
    if system.role not in INSTRUCTING or not users:
        return turns
    index = users[-1 if last else 0]
    rest[index] = replace(rest[index], content=joined([system.content, rest[index].content]))
    return rest


def text_before_calls(turns: list[ChatMessage], end: int | None = None) -> list[ChatMessage]:
    """Text beside calls gets an assistant's turn of its own, among the turns before `end`."""
    result = []
    for turn in turns[:end]:
        if turn.tool_calls and turn.content:
            result += [replace(turn, tool_calls=None), ChatMessage(turn.role, "", tool_calls=turn.tool_calls)]
        else:
            result.append(turn)
    return result if end is None else result + turns[end:]


def text_before_finished_calls(turns: list[ChatMessage]) -> list[ChatMessage]:
    """The same up to the last answer, for templates that take such text for reasoning and drop it after an answer."""
    return text_before_calls(turns, max((index for index, turn in enumerate(turns) if _is_answer(turn)), default=0))


def one_answer_each(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Between two user's turns, leaves exactly one assistant's turn without calls: the last, with the text of all.

    This is for templates that check whether roles alternate, and count neither calls nor results.
    """
    result: list[ChatMessage] = []
    runs = [list(run) for _, run in itertools.groupby(turns, lambda turn: turn.role in ("assistant", "tool"))]
    for run in runs:
        if answers := [turn for turn in run if _is_answer(turn)]:
            result += _with_answers_joined(run, answers)
        elif run[0].role in ("assistant", "tool") and run is not runs[-1]:
            result += [*run, ChatMessage("assistant", "")]
        else:
            result += run
    return result


def without_empty_turns(turns: list[ChatMessage]) -> list[ChatMessage]:
    return [turn if turn.content or turn.tool_calls else replace(turn, content=_NOTHING_SAID) for turn in turns]


def _is_answer(turn: ChatMessage) -> bool:
    return turn.role == "assistant" and not turn.tool_calls


def _with_answers_joined(run: list[ChatMessage], answers: list[ChatMessage]) -> Iterator[ChatMessage]:
    for turn in run:
        if turn is answers[-1]:
            yield from merged(answers)
        elif not _is_answer(turn):
            yield turn
