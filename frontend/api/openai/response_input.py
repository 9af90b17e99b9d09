"""The items of a request to `/v1/responses`, and the messages that they become."""

from typing import Any, Literal

from msgspec import Struct

from ...asgi.bodies import convert
from ...core.errors import InvalidRequest, Unsupported
from ...text.chat_template import ChatMessage
from ..history import TEXT_ONLY, Attachments, as_text, newest_index, past_call, summary_message, unreadable
from ..opaque import unpack
from .messages import ContentPart, joined_text
from .response_tools import qualified

_CLIENT_CALLS = {
    *("apply_patch_call", "clock_call", "computer_call", "local_shell_call", "multi_agent_call", "program"),
    *("shell_call", "tool_search_call", "video_metadata_call", "video_read_call"),
}
"""Calls of built-in tools whose result is an item of its own."""

_CLIENT_OUTPUTS = {*(f"{kind}_output" for kind in _CLIENT_CALLS - {"tool_search_call"}), "tool_search_output"}

_HOSTED_CALLS = {"code_interpreter_call", "file_search_call", "image_generation_call", "mcp_call", "web_search_call"}
"""Calls of tools that OpenAI ran. Each item has its own result."""

_SETTINGS = {"additional_tools", "compaction_trigger", "configuration_update"}
"""Items that change the request, and add no message."""

_BOOKKEEPING = {"mcp_approval_request", "mcp_approval_response", "mcp_list_tools", "reasoning_deadline"}
"""Items that are of no use to a model here."""

_FOREIGN_SUMMARY = "(Another provider wrote the summary, and it cannot be read here. Ask for whatever you need of it.)"


class _Output(Struct, frozen=True):
    """A function's `output`, wrapped so that `convert` can validate it."""

    output: str | list[ContentPart]


class InputItem(Struct, frozen=True):
    """One item of `input`. The members that are of any type have different shapes in different kinds of item."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: Any = None
    current_time: str | None = None
    # What a built-in tool was asked, and what it gave.
    action: Any = None
    actions: Any = None
    operation: Any = None
    queries: Any = None
    code: Any = None
    revised_prompt: Any = None
    outputs: Any = None
    results: Any = None
    result: Any = None
    error: Any = None
    # Changes to the request's own fields.
    tools: Any = None
    reasoning: dict[str, Any] | None = None
    text: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        """The item's type, which a message and a reference may leave out."""
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def chat_messages(self, place: str, newest: bool, attachments: Attachments = TEXT_ONLY) -> list[ChatMessage]:
        """Converts the item. `place` is its path in the body, for errors."""
        name = qualified(self.namespace, self.name or "")
        match kind := self.kind:
            case "message" if self.role and self.content is not None:
                return [ChatMessage(self.role, joined_text(self.content, f"{place}.content", newest, attachments))]
            case "message":
                raise InvalidRequest(f"`{place}` is a message, and needs a `role` and `content`.", place)
            case "item_reference":
                raise Unsupported(
                    f"`{place}` refers to an earlier item, but this server stores none. Set `store: false`, so that "
                    "the client sends the items themselves. In the AI SDK, that is `providerOptions.openai.store`.",
                    place,
                )
            case "reasoning":
                shown = joined_text(self.content or self.summary or "", f"{place}.content")
                return [ChatMessage("assistant", "", reasoning_content=unpack(self.encrypted_content) or shown)]
            case "compaction":
                return [summary_message(unpack(self.encrypted_content) or _FOREIGN_SUMMARY)]
            case "current_time_reminder":
                return [ChatMessage("system", f"The time is now {self.current_time}.")]
            case "agent_message":
                return [ChatMessage("user", joined_text(self.content or "", f"{place}.content", False, attachments))]
            case "function_call":
                return [self._call(name, self.arguments)]
            case "custom_tool_call":
                return [self._call(name, {"input": self.input or ""})]
            case "function_call_output" | "custom_tool_call_output":
                output = convert({"output": self.output or ""}, _Output, place).output
                return [self._result(joined_text(output, f"{place}.output", False, attachments))]
            case "computer_call_output" if isinstance(self.output, dict) and attachments.takes_images:
                return [
                    self._result(attachments.image(self.output.get("image_url"), "image", f"{place}.output", False))
                ]
            case _ if kind in _CLIENT_CALLS:
                return [self._built_in_call()]
            case _ if kind in _CLIENT_OUTPUTS:
                return [self._built_in_result()]
            case _ if kind in _HOSTED_CALLS:
                return [self._built_in_call(), self._built_in_result()]
            case _ if kind in _SETTINGS or kind in _BOOKKEEPING:
                return []
        return [ChatMessage("system", unreadable(kind, place, newest))]

    def _call(self, name: str, arguments: object) -> ChatMessage:
        return ChatMessage("assistant", "", tool_calls=[past_call(self.call_id or self.id, name, arguments)])

    def _result(self, text: str) -> ChatMessage:
        return ChatMessage("tool", text, tool_call_id=self.call_id)

    def _built_in_call(self) -> ChatMessage:
        """Shows a built-in tool as a function, so that the model is not led to make up such results in its own text."""
        members = ("action", "actions", "operation", "queries", "code", "revised_prompt", "name", "arguments")
        return self._call(self.kind, {key: value for key in members if (value := getattr(self, key)) is not None})

    def _built_in_result(self) -> ChatMessage:
        if self.kind == "image_generation_call" and self.result:
            text = unreadable("image", "result", newest=False)
        else:
            given = [self.output, self.outputs, self.results, self.result, self.error]
            text = "\n".join(map(as_text, filter(None, given))) or "Done."
        return ChatMessage("tool", text, tool_call_id=self.call_id or self.id)


def input_messages(items: list[InputItem], attachments: Attachments) -> list[ChatMessage]:
    """Converts a request's `input`."""
    newest = newest_index(["tool" if item.kind.endswith("_output") else item.role for item in items])
    converted = (
        item.chat_messages(f"input[{index}]", index == newest, attachments) for index, item in enumerate(items)
    )
    return [message for messages in converted for message in messages]
