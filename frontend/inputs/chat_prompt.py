"""Turns a conversation into tokens, so that only the template's own markup makes control tokens."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from ..core.tools import Tool
from ..images.placing import PlacedImages
from ..structured.parsing.formats import END_THINK, THINK, ReasoningFormat
from ..structured.parsing.parser import ParserConfig
from ..text.chat_template import ChatMessage
from ..text.control import ControlTokens, unescape
from .conversation import Conversation, render
from .model import Model

_INLINE_REASONING = re.compile(rf"(\s*{THINK})?(.*?)(?<![ `]){END_THINK}", re.DOTALL)
"""Reasoning at the start of an answer. After a space or a backtick, the closing tag is only being mentioned."""


class ChatPrompt(NamedTuple):
    """A rendered conversation, not yet tokenized, and how to parse the answer to it."""

    escaped: str  # the template's output, with the flags of `ControlTokens.escape` in the client's text
    parser_config: ParserConfig
    control: ControlTokens
    images: PlacedImages | None = None

    @property
    def text(self) -> str:
        return unescape(self.escaped)

    def tokens(self) -> list[int]:
        tokens = self.control.encode(self.escaped)
        return self.images.expand_pads(tokens) if self.images else tokens


def chat_prompt(conversation: Conversation, model: Model, field: str, parse_special: bool = False) -> ChatPrompt:
    """Renders a conversation with the client's text escaped.

    With `parse_special` nothing is escaped, so the client's text can make control tokens, as it can in transformers.
    """
    template, tools = model.template_for(conversation.tools is not None), conversation.tools
    source = template.source if template else ""
    control = model.control_tokens(model.tokenizer, source)
    if not parse_special:
        messages = [_escaped(message, control, END_THINK in source, model) for message in conversation.messages]
        if conversation.continues and model.reasoning_format:
            messages[-1] = _with_open_reasoning(
                conversation.messages[-1], messages[-1], control, model.reasoning_format
            )
        shown = tools and replace(tools, offered=[_escaped_tool(tool, control) for tool in tools.offered])
        variables = control.escape(conversation.variables)
        conversation = replace(conversation, messages=messages, variables=variables, tools=shown)
    escaped, parser_config = render(conversation, model, field)
    parser_config = replace(parser_config, tools=parser_config.tools and tools)
    if not (conversation.image_urls and model.image_layout):
        return ChatPrompt(escaped, parser_config, control)
    images = PlacedImages(escaped, conversation.images, model.image_layout, model.tokenizer, field)
    return ChatPrompt(images.text, parser_config, control, images)


def _with_open_reasoning(
    message: ChatMessage, escaped: ChatMessage, control: ControlTokens, format: ReasoningFormat
) -> ChatMessage:
    """Restores the opening tag of an answer that is to be continued from the middle of its reasoning."""
    space, tag, reasoning = message.content.partition(format.opening)
    if message.role != "assistant" or not tag or space.strip() or format.closing in reasoning:
        return escaped
    return replace(escaped, content=space + tag + control.escape(reasoning))


def _escaped_tool(tool: Tool, control: ControlTokens) -> Tool:
    return replace(tool, spec=control.escape(tool.spec))


def _escaped(message: ChatMessage, control: ControlTokens, template_splits: bool, model: Model) -> ChatMessage:
    """Escapes a message, except for the tags of reasoning at the start of an earlier answer.

    A template that splits reasoning from the answer has to find those tags. The opening tag is missing if it was in the
    prompt and no reasoning parser took the reasoning out of the answer.
    """
    escaped = replace(control.escape(message), role=message.role)
    inline = _INLINE_REASONING.match(message.content) if template_splits and message.role == "assistant" else None
    if not inline or not (inline[1] or model.reasoning_format is None):
        return escaped
    reasoning, answer = control.escape(inline[2]), control.escape(message.content[inline.end() :])
    return replace(escaped, content=f"{inline[1] or ''}{reasoning}{END_THINK}{answer}")
