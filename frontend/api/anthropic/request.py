"""The body of `/v1/messages`, and how it becomes a conversation."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from ...asgi.bodies import convert, decode_body
from ...core.errors import InvalidRequest, Unsupported
from ...core.ranges import CacheSalt, ParseSpecial, Share, StopStrings, Temperature, TopK
from ...core.tools import Schema, Tool, Toolset, offer, refuse_built_in
from ...inputs.conversation import Conversation, template_variables, thinking_switches
from ...inputs.model import Model, Skill
from ...inputs.request import Request
from ...inputs.reshaping.messages import inline_late_instructions
from ...structured.grammar.constraint import JsonSchema
from ...text.chat_template import ChatMessage, PastCall, PastFunction
from ..opaque import unpack
from .writer import MessagesWriter

_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Matches a line that Claude Code puts at the start of a system block.

The line changes with each request, so it is removed, or it would defeat the prefix cache.
"""


class InputBlock(Struct, frozen=True):
    """A text, thinking, tool_use or tool_result block."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    id: str | None = None
    name: str = ""
    input: dict[str, Any] = field(default_factory=dict)
    tool_use_id: str | None = None
    is_error: bool | None = None
    content: Any = None  # validated only for a tool result, since other blocks have other shapes here


class _Result(Struct, frozen=True):
    """A tool result's `content`, wrapped so that `convert` can validate it."""

    content: str | list[InputBlock]


class InputMessage(Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]

    def chat_messages(self, place: str) -> Iterator[ChatMessage]:
        """Yields a `tool` message for each tool result, and then one message with the other blocks."""
        texts, thoughts, calls, results = [], [], [], []
        for index, block in enumerate(_blocks(self.content)):
            match block.type:
                case "thinking" | "redacted_thinking":
                    thoughts.append(block.thinking or unpack(block.signature) or "")
                case "tool_use" if self.role != "assistant":
                    where = f"{place}[{index}]"
                    raise InvalidRequest(f"`{where}` is a call, which only an assistant's message may have.", where)
                case "tool_use":
                    calls.append(PastCall(block.id, PastFunction(block.name, block.input)))
                case "tool_result":
                    inner = f"{place}[{index}].content"
                    content = convert({"content": block.content or ""}, _Result, f"{place}[{index}]").content
                    text = ("Error: " if block.is_error else "") + _joined(content, inner)
                    results.append(ChatMessage("tool", text, tool_call_id=block.tool_use_id))
                case _:
                    texts.append(_text(block, f"{place}[{index}]"))
        yield from results
        if texts or calls or not results:
            reasoning = "\n".join(thoughts) or None
            yield ChatMessage(self.role, "\n".join(texts), reasoning_content=reasoning, tool_calls=calls or None)


class InputTool(Struct, frozen=True):
    name: str = ""
    type: str | None = None  # any type but `custom` is a tool built into Anthropic's models, and is left out
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    function: Any = None  # this and `parameters` are read only to recognise a tool in OpenAI's shape
    parameters: Any = None

    def tool(self, place: str) -> Tool | None:
        """Converts the tool, or returns None for a built-in one. `place` is its path in the body, for errors."""
        if self.type == "function" or self.function is not None or self.parameters is not None:
            raise InvalidRequest(f"`{place}` has OpenAI's shape. Give it `name`, `input_schema` and no `type`.", place)
        if self.type not in (None, "custom"):
            return None
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool.of(self.name, description, self.input_schema, self.strict)


class ToolUse(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct, frozen=True):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(Struct, frozen=True, kw_only=True):
    model: str | None = None
    stream: bool = False
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[InputBlock] = ""
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    stop_sequences: StopStrings | None = None
    tools: list[InputTool] = field(default_factory=list)
    tool_choice: ToolUse = ToolUse()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the former name of `output_config.format`
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    parse_special: ParseSpecial = False
    cache_salt: CacheSalt = ""

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return decode_body(raw, cls, {"container": [], "mcp_servers": [[]]})

    def conversation(self) -> Conversation:
        blocks = [replace(block, text=_BILLING.sub("", block.text)) for block in _blocks(self.system)]
        system = _joined([block for block in blocks if block.text or block.type != "text"], "system")
        history = [ChatMessage("system", system)] if system else []
        for index, message in enumerate(self.messages):
            history += message.chat_messages(f"messages[{index}].content")
        switches = thinking_switches(self.thinking.type != "disabled") if self.thinking else {}
        variables = template_variables(self.output_config.effort, switches | self.chat_template_kwargs)
        return Conversation(inline_late_instructions(history), variables, self._toolset())

    @property
    def skill(self) -> Skill:
        return "chat"

    def request(self, model: Model) -> Request:
        if self.messages[-1].role == "assistant":
            raise Unsupported("This server cannot continue an answer. End `messages` with a user's.", "messages")
        format = self.output_config.format or self.output_format
        return Request(
            prompts=[self.conversation()],
            prompt_field="messages",
            parse_special=self.parse_special,
            sampling=model.sampling_with(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p),
            max_tokens=self.max_tokens,
            stop_strings=self.stop_sequences and list(filter(None, self.stop_sequences)),
            cache_salt=self.cache_salt,
            constraint=JsonSchema("output_config.format", format.schema) if format else None,
        )

    def writer(self, model: Model, fingerprint: str) -> MessagesWriter:
        display = self.thinking.display if self.thinking else None
        return MessagesWriter(model.name, shows_thinking=display in (None, "summarized"))

    def _toolset(self) -> Toolset | None:
        use = self.tool_choice
        tools = [own for index, tool in enumerate(self.tools) if (own := tool.tool(f"tools[{index}]"))]
        named = use.name if use.type == "tool" else None
        if use.type == "none":
            return None
        if self.tools and not tools:
            refuse_built_in([str(tool.type) for tool in self.tools])
        return offer(tools, use.type == "any", named, not use.disable_parallel_tool_use)


def _blocks(content: str | list[InputBlock]) -> list[InputBlock]:
    return [InputBlock("text", content)] if isinstance(content, str) else content


def _joined(content: str | list[InputBlock], place: str) -> str:
    return "\n".join(_text(block, f"{place}[{index}]") for index, block in enumerate(_blocks(content)))


def _text(block: InputBlock, place: str) -> str:
    if block.type != "text":
        raise Unsupported(f"`{place}` is of type {block.type!r}, but this model takes only text.", place)
    return block.text
