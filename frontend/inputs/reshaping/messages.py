"""Changes to the roles and the order of messages, each for some templates' demands. All take linear time."""

import itertools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ...text.chat_template import INSTRUCTION_ROLES, ChatMessage

_PLACEHOLDER = "..."


def joined(texts: Iterable[str | None]) -> str:
    """Joins the texts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, texts))


def merged(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Merges adjacent messages of one role, except tool results, since many templates insist that roles alternate."""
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
    """Where one role has several `name`s, starts each text with its name, so that the model can tell them apart."""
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


def inline_late_instructions(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Turns system and developer messages that come after the start into user messages, in the same place.

    Some templates refuse such messages, and moving them to the start would spoil the cached prefix. One that follows a
    tool result is appended to that result instead: a user message there would count as a new question, and templates
    drop the reasoning that came before a question.
    """
    result: list[ChatMessage] = []
    for is_instruction, run in itertools.groupby(messages, lambda message: message.role in INSTRUCTION_ROLES):
        if not is_instruction:
            result += run
        elif result and result[-1].role == "tool":
            result[-1] = replace(result[-1], content=joined(message.content for message in [result[-1], *run]))
        else:
            role = "user" if result else "system"
            result += [ChatMessage(role, message.content) for message in run]
    return merged(result)


def opened_by_user(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Makes a user message come first: the opening instructions become one, or else an empty one is added.

    Nothing changes if a user message already follows the instructions.
    """
    instructions = list(itertools.takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages))
    rest = messages[len(instructions) :]
    if rest and rest[0].role == "user":
        return messages
    return [ChatMessage("user", joined(message.content for message in instructions)), *rest]


def system_in_user_message(messages: list[ChatMessage], last: bool) -> list[ChatMessage]:
    """Moves an opening system message to the start of the first user message, or of the `last`."""
    system, *rest = messages
    users = [index for index, message in enumerate(rest) if message.role == "user"]
    if system.role not in INSTRUCTION_ROLES or not users:
        return messages
    index = users[-1 if last else 0]
    rest[index] = replace(rest[index], content=joined([system.content, rest[index].content]))
    return rest


def text_before_calls(messages: list[ChatMessage], end: int | None = None) -> list[ChatMessage]:
    """Splits each message before index `end` that has both text and calls into two: the text, and then the calls."""
    result = []
    for message in messages[:end]:
        if message.tool_calls and message.content:
            result += [replace(message, tool_calls=None), ChatMessage(message.role, "", tool_calls=message.tool_calls)]
        else:
            result.append(message)
    return result if end is None else result + messages[end:]


def text_before_finished_calls(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Splits text from calls in the messages before the last answer.

    This is for templates that take the text beside a call for reasoning, and drop it once an answer has followed.
    """
    return text_before_calls(
        messages, max((index for index, message in enumerate(messages) if _is_answer(message)), default=0)
    )


def one_answer_each(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Leaves exactly one answer between two user messages: the last, with the text of them all.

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
    """Gives a placeholder text to each message that has neither text nor calls."""
    return [
        message if message.content or message.tool_calls else replace(message, content=_PLACEHOLDER)
        for message in messages
    ]


def _is_answer(message: ChatMessage) -> bool:
    """Whether the message is an answer: an assistant message without calls."""
    return message.role == "assistant" and not message.tool_calls


def _with_answers_joined(run: list[ChatMessage], answers: list[ChatMessage]) -> Iterator[ChatMessage]:
    for message in run:
        if message is answers[-1]:
            yield from merged(answers)
        elif not _is_answer(message):
            yield message
