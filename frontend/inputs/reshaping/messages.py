"""Changes to the roles and the order of turns, each for templates that insist on something. All take linear time."""

import itertools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ...text.chat_template import INSTRUCTING, ChatMessage

_NOTHING_SAID = "..."


def joined(texts: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, texts))


def merged(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Makes neighbours with one role into one turn, since many templates insist that roles alternate."""
    runs: list[list[ChatMessage]] = []
    for message in messages:
        if runs and runs[-1][0].role == message.role != "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        replace(
            run[0],
            content=joined(message.content for message in with_speakers(run)),
            reasoning_content=joined(message.reasoning_content for message in run) or None,
            tool_calls=[call for message in run for call in message.tool_calls or ()] or None,
        )
        if len(run) > 1
        else run[0]
        for run in runs
    ]


def with_speakers(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Where one role has several names, each text starts with its speaker's, so that the model can tell them apart."""
    names: dict[str, set[str]] = {}
    for message in messages:
        if message.name and message.role != "tool":
            names.setdefault(message.role, set()).add(message.name)
    return [
        replace(message, content=f"{message.name}: {message.content}", name=None)
        if message.name and message.content and len(names.get(message.role, ())) > 1
        else message
        for message in messages
    ]


def in_place(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Late instructions become the user's: some templates refuse them, and moving them up would spoil the cache.

    After a result they join that result. A user's turn there would count as a new question, and templates drop the
    reasoning that came before one.
    """
    result: list[ChatMessage] = []
    for instructing, run in itertools.groupby(messages, lambda message: message.role in INSTRUCTING):
        if not instructing:
            result += run
        elif result and result[-1].role == "tool":
            result[-1] = replace(result[-1], content=joined(message.content for message in [result[-1], *run]))
        else:
            role = "user" if result else "system"
            result += [ChatMessage(role, message.content) for message in run]
    return merged(result)


def opened_by_user(messages: list[ChatMessage]) -> list[ChatMessage]:
    """If no user speaks first, the opening instructions become the user's, or else an empty user's turn is added."""
    instructions = list(itertools.takewhile(lambda message: message.role in INSTRUCTING, messages))
    rest = messages[len(instructions) :]
    if rest and rest[0].role == "user":
        return messages
    return [ChatMessage("user", joined(message.content for message in instructions)), *rest]


def system_in_user_message(messages: list[ChatMessage], last: bool) -> list[ChatMessage]:
    """Moves an opening system message to the start of the first user's turn, or of the `last`."""
    system, *rest = messages
    users = [index for index, message in enumerate(rest) if message.role == "user"]
    if system.role not in INSTRUCTING or not users:
        return messages
    index = users[-1 if last else 0]
    rest[index] = replace(rest[index], content=joined([system.content, rest[index].content]))
    return rest


def text_before_calls(messages: list[ChatMessage], end: int | None = None) -> list[ChatMessage]:
    """Text beside calls gets an assistant's turn of its own, among the turns before `end`."""
    result = []
    for message in messages[:end]:
        if message.tool_calls and message.content:
            result += [replace(message, tool_calls=None), ChatMessage(message.role, "", tool_calls=message.tool_calls)]
        else:
            result.append(message)
    return result if end is None else result + messages[end:]


def text_before_finished_calls(messages: list[ChatMessage]) -> list[ChatMessage]:
    """The same up to the last answer, for templates that take such text for reasoning and drop it after an answer."""
    return text_before_calls(
        messages, max((index for index, message in enumerate(messages) if _is_answer(message)), default=0)
    )


def one_answer_each(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Between two user's turns, leaves exactly one assistant's turn without calls: the last, with the text of all.

    This is for templates that check whether roles alternate, and count neither calls nor results.
    """
    result: list[ChatMessage] = []
    runs = [list(run) for _, run in itertools.groupby(messages, lambda message: message.role in ("assistant", "tool"))]
    for run in runs:
        if answers := [message for message in run if _is_answer(message)]:
            result += _with_answers_joined(run, answers)
        elif run[0].role in ("assistant", "tool") and run is not runs[-1]:
            result += [*run, ChatMessage("assistant", "")]
        else:
            result += run
    return result


def without_empty_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    return [
        message if message.content or message.tool_calls else replace(message, content=_NOTHING_SAID)
        for message in messages
    ]


def _is_answer(message: ChatMessage) -> bool:
    return message.role == "assistant" and not message.tool_calls


def _with_answers_joined(run: list[ChatMessage], answers: list[ChatMessage]) -> Iterator[ChatMessage]:
    for message in run:
        if message is answers[-1]:
            yield from merged(answers)
        elif not _is_answer(message):
            yield message
