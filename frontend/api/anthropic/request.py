"""The body of `/v1/messages`, and how it becomes a conversation."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from ...asgi.bodies import convert, decode_body
from ...core.errors import InvalidRequest, Unsupported
from ...core.ranges import CacheSalt, Count, ParseSpecial, Priority, StopStrings, Temperature, TopK
from ...core.tools import Schema, Tool, Toolset, offer, refuse_built_in
from ...inputs.conversation import Conversation, cap_if_off, template_variables, thinking_switches
from ...inputs.model import Model, Skill
from ...inputs.request import Request
from ...inputs.reshaping.messages import inline_late_instructions
from ...structured.grammar.constraint import JsonSchema
from ...text.chat_template import ChatMessage
from ..history import TEXT_ONLY, Attachments
from ..openai.reasoning import Budget, least_budget
from .blocks import InputBlock, InputMessage, blocks_of, input_messages, joined_text
from .writer import MessagesWriter

_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Matches a line that Claude Code puts at the start of a system block.

The line changes with each request, so it is removed, or it would defeat the prefix cache.
"""

_UNSUPPORTED: Mapping[str, Sequence[object]] = {
    "compaction": [],
    "container": [],
    "mcp_servers": [[]],
    "resumption": [{"type": "disabled"}],
    "thread": [],
    **{field: [{}] for field in ("vllm_xargs", "kv_transfer_params", "ec_transfer_params")},
}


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


class ToolChange(Struct, frozen=True):
    """The tool of a `tool_addition` or `tool_removal` block."""

    type: str
    name: str = ""
    definition: InputTool | None = None


class ToolUse(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Budget | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct, frozen=True):
    effort: str | None = None
    format: OutputFormat | None = None


class ContextEdit(Struct, frozen=True):
    type: str


class ContextManagement(Struct, frozen=True):
    edits: list[ContextEdit] | None = None


class MessagesRequest(Struct, frozen=True, kw_only=True):
    model: str | None = None
    stream: bool = False
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    """If the last is the assistant's, the answer continues it."""
    system: str | list[InputBlock] = ""
    max_tokens: Annotated[int, Meta(ge=-1)] | None = None
    """0 only fills the cache. The default, like -1, is the model's own limit, or else none."""
    min_tokens: Count | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Annotated[float, Meta(ge=-1, le=1)] | None = None
    """-1 keeps every token."""
    stop_sequences: StopStrings | None = None
    tools: list[InputTool] = field(default_factory=list)
    tool_choice: ToolUse = ToolUse()
    thinking: ThinkingConfig | None = None
    """Signatures are not checked. With a `display` other than `summarized`, the signature carries the reasoning."""
    output_config: OutputConfig = OutputConfig()
    """Its `format` and `effort` apply. An effort with no `thinking` turns reasoning on, except from Claude Code, which
    sends that when thinking is off."""
    output_format: OutputFormat | None = None
    """The former name of `output_config.format`."""
    context_management: ContextManagement = ContextManagement()
    """It may only clear thinking."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    parse_special: ParseSpecial = False
    cache_salt: CacheSalt = ""
    priority: Priority = 0

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        body = decode_body(raw, cls, _UNSUPPORTED)
        if body.top_p is not None and -1 < body.top_p < 0:
            raise InvalidRequest(f"`top_p` is {body.top_p}. Give 0 to 1, or -1 to keep every token.", "top_p")
        for edit in body.context_management.edits or ():
            if not edit.type.startswith("clear_thinking"):  # which templates do for themselves
                message = f"This server does not support {edit.type} in `context_management`. Leave it out."
                raise Unsupported(message, "context_management")
        return body

    def conversation(self, model: Model) -> Conversation:
        blocks = [replace(block, text=_BILLING.sub("", block.text)) for block in blocks_of(self.system)]
        system = joined_text(
            [block for block in blocks if block.text or block.type != "text"], "system", True, TEXT_ONLY
        )
        attachments = Attachments(model.image_layout is not None)
        history = [ChatMessage("system", system)] if system else []
        if not (history := history + input_messages(self.messages, attachments)):
            raise InvalidRequest("`messages` has nothing for the model to read.", "messages")
        switches = thinking_switches(self.thinking.type != "disabled") if self.thinking else {}
        variables = template_variables(self._effort(), switches | self.chat_template_kwargs)
        history = inline_late_instructions(history)
        continues = history[-1].role == "assistant" and not history[-1].tool_calls
        return Conversation(history, variables, self._toolset(), continues, attachments.image_urls)

    @property
    def skill(self) -> Skill:
        return "chat"

    def request(self, model: Model) -> Request:
        conversation = self.conversation(model)
        if conversation.messages[-1].tool_calls:  # its tokens can be counted, but it cannot be answered
            raise InvalidRequest("`messages` ends with a `tool_use`. Add a message with its `tool_result`.", "messages")
        budget = self.thinking.budget_tokens if self.thinking else None
        top_p = 1.0 if self.top_p == -1 else self.top_p
        format = self.output_config.format or self.output_format
        return Request(
            prompts=[conversation],
            prompt_field="messages",
            parse_special=self.parse_special,
            sampling=model.sampling_with(temperature=self.temperature, top_k=self.top_k, top_p=top_p),
            max_tokens=None if self.max_tokens == -1 else self.max_tokens,
            min_tokens=self.min_tokens,
            thinking_budget=least_budget(cap_if_off(conversation, self.chat_template_kwargs), budget),
            stop_strings=self.stop_sequences and list(filter(None, self.stop_sequences)),
            cache_salt=self.cache_salt,
            constraint=JsonSchema("output_config.format", format.schema) if format else None,
        )

    def writer(self, model: Model, fingerprint: str) -> MessagesWriter:
        display = self.thinking.display if self.thinking else None
        return MessagesWriter(model.name, shows_thinking=display in (None, "summarized"))

    def _effort(self) -> str | None:
        """The effort of the latest system message that sets one, or else the request's. `none` with thinking off."""
        efforts = (message.output_config.effort for message in reversed(self.messages) if message.output_config)
        effort = next(filter(None, efforts), self.output_config.effort)
        if self.thinking:
            return "none" if self.thinking.type == "disabled" else effort  # some templates have no other switch
        # With thinking off, Claude Code leaves out `thinking` and still sends an effort.
        is_claude_code = any(_BILLING.match(block.text) for block in blocks_of(self.system))
        return "none" if effort and is_claude_code else effort

    def _toolset(self) -> Toolset | None:
        """The request's `tools`, with the additions and removals that its messages make."""
        use = self.tool_choice
        tools = {own.name: own for index, tool in enumerate(self.tools) if (own := tool.tool(f"tools[{index}]"))}
        if use.type == "none":
            return None
        withdrawn: set[str] = set()
        for added, change, place in self._tool_changes():
            own = change.definition.tool(f"{place}.definition") if change.definition else None
            if own:
                tools[own.name] = own
            if own or change.type == "tool_reference":
                (withdrawn.discard if added else withdrawn.add)(own.name if own else change.name)
        if self.tools and not tools:
            refuse_built_in([str(tool.type) for tool in self.tools])
        offered = [tool for name, tool in tools.items() if name not in withdrawn]
        named = use.name if use.type == "tool" else None
        return offer(offered, use.type == "any", named, not use.disable_parallel_tool_use)

    def _tool_changes(self) -> Iterator[tuple[bool, ToolChange, str]]:
        """Yields for each change whether it is an addition, its tool, and its path in the body."""
        for index, message in enumerate(self.messages):
            for number, block in enumerate(blocks_of(message.content)):
                for each in block.tool_changes or [block]:
                    if each.type in ("tool_addition", "tool_removal"):
                        place = f"messages[{index}].content[{number}].tool"
                        yield each.type == "tool_addition", convert(each.tool, ToolChange, place), place
