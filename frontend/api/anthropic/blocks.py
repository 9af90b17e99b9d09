"""The messages of a request to `/v1/messages`, and the `ChatMessage`s that their blocks become."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from ...asgi.bodies import convert
from ...core.errors import InvalidRequest
from ...text.chat_template import ChatMessage
from ...text.image_marks import join_parts
from ..history import Attachments, as_text, newest_index, past_call, summary_message, unreadable
from ..opaque import unpack

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_LEFT_OUT = ("redacted_thinking", "fallback", "mcp_tool_listing", "compaction", "tool_addition", "tool_removal")
"""Blocks that add no text to their message. The last three act on the conversation as a whole."""

_REMINDER = "<system-reminder>"
"""The tag with which an agent starts a text of its own that it has put beside a tool's result."""


class InputBlock(Struct, frozen=True):
    """A block of any type. The members that are of any type have different shapes in different blocks."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    status: str | None = None
    content: Any = None
    source: Any = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None
    tabs: Any = None
    tool: dict[str, Any] | None = None
    tool_changes: "list[InputBlock] | None" = None

    def plain_text(self, place: str, newest: bool, attachments: Attachments) -> str:
        """The text of a block that is neither a call nor a result. `place` is its path in the body, for errors."""
        match self.type, self.source:
            case "text", _:
                return self.text
            case "image", {"type": "base64", "data": str(data)}:
                return attachments.image(f"data:;base64,{data}", self.type, place, newest)
            case "image", source:
                return attachments.image(
                    source.get("url") if isinstance(source, dict) else None, self.type, place, newest
                )
            case "search_result", source:
                return _lines(self.title, as_text(source or ""), _inner_text(self.content, place, newest, attachments))
            case "document", {"type": "text", "data": str(text)}:
                return _lines(self.title, self.context, text)
            case "document", {"type": "content", "content": content}:
                return _lines(self.title, self.context, _inner_text(content, f"{place}.source", newest, attachments))
            case "tool_reference", _:
                return f"You can now call {self.tool_name}."
            case "browser_state", _:
                return f"The browser's tabs: {as_text(self.tabs)}"
        return unreadable(self.type, place, newest)

    def result(self, place: str, attachments: Attachments) -> ChatMessage:
        """Converts the result of a client's tool, or of one that Anthropic ran."""
        is_blocks = self.type in ("tool_result", "mcp_tool_result")
        text = _inner_text(self.content, place, False, attachments) if is_blocks else as_text(self.content)
        failed = self.is_error or self.status == "failed"
        return ChatMessage("tool", f"Error: {text}" if failed else text, tool_call_id=self.tool_use_id)


class _Content(Struct, frozen=True):
    """A block's `content`, wrapped so that `convert` can validate it."""

    content: str | list[InputBlock]


class TurnConfig(Struct, frozen=True):
    effort: str | None = None


class InputMessage(Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock] | None = None  # a system message may have only an `output_config`
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    def chat_messages(self, place: str, newest: bool, start: int, attachments: Attachments) -> Iterator[ChatMessage]:
        """Converts the blocks from index `start`. A user's results go first, so that they follow their calls."""
        if self.content is None and not self.output_config:
            raise InvalidRequest(f"`{place}` is missing.", place)
        placed = [(block, f"{place}[{index}]") for index, block in enumerate(blocks_of(self.content))][start:]
        placed = [(block, where) for block, where in placed if block.type not in _LEFT_OUT]
        if self.role != "assistant":
            placed.sort(key=lambda each: not _is_result(each[0]))
        follows_result = False
        for are_results, run in itertools.groupby(placed, lambda each: _is_result(each[0])):
            if are_results:
                yield from (block.result(where, attachments) for block, where in run)
            else:
                yield self._chat_message(list(run), newest and not follows_result, follows_result, attachments)
            follows_result = are_results
        if not placed and self.role != "system" and not start:
            yield ChatMessage(self.role, "")

    def _chat_message(
        self, placed: list[tuple[InputBlock, str]], newest: bool, follows_result: bool, attachments: Attachments
    ) -> ChatMessage:
        texts, thoughts, calls = [], [], []
        for block, place in placed:
            if block.type == "thinking":
                thoughts.append(block.thinking or unpack(block.signature) or "")
            elif block.type not in _CALLS:
                texts.append(block.plain_text(place, newest, attachments))
            elif self.role == "assistant":
                calls.append(past_call(block.id, block.name, block.input))
            else:
                raise InvalidRequest(f"`{place}` is a call, which only an assistant's message may have.", place)
        # As a user's message, a reminder would count as a new question, and templates would drop the loop's reasoning.
        reminds = self.role == "user" and follows_result and all(text.lstrip().startswith(_REMINDER) for text in texts)
        reasoning = "\n".join(thoughts) or None
        role = "system" if reminds else self.role
        return ChatMessage(role, join_parts(texts), reasoning_content=reasoning, tool_calls=calls or None)


def input_messages(messages: list[InputMessage], attachments: Attachments) -> list[ChatMessage]:
    """Converts a request's `messages`. The latest `compaction` block's summary replaces all that comes before it."""
    roles = [message.role for message in messages]
    newest, last_user = newest_index(roles), max((i for i, role in enumerate(roles) if role == "user"), default=0)
    history: list[ChatMessage] = []
    for index, message in enumerate(messages):
        start = 0
        for number, block in enumerate(blocks_of(message.content)):
            if block.type == "compaction" and block.content:
                history, start = [summary_message(as_text(block.content))], number + 1
                attachments.image_urls.clear()
        if not (message.clear_at == "next_user_message" and index < last_user):
            history += message.chat_messages(f"messages[{index}].content", index == newest, start, attachments)
    return history


def blocks_of(content: str | list[InputBlock] | None) -> list[InputBlock]:
    return [InputBlock("text", content)] if isinstance(content, str) else content or []


def joined_text(content: str | list[InputBlock], place: str, newest: bool, attachments: Attachments) -> str:
    blocks = enumerate(blocks_of(content))
    return join_parts(block.plain_text(f"{place}[{index}]", newest, attachments) for index, block in blocks)


def _inner_text(content: object, place: str, newest: bool, attachments: Attachments) -> str:
    blocks = convert({"content": content or ""}, _Content, place).content
    return joined_text(blocks, f"{place}.content", newest, attachments)


def _is_result(block: InputBlock) -> bool:
    return block.type.endswith("tool_result")


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))
