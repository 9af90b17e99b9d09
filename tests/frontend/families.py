"""Models of other families: SmolLM2's tokenizer with their markers added, and their real templates from trl."""

# ruff: noqa: RUF001 (DeepSeek's markers have a full-width bar)

import contextlib
import functools
import importlib.metadata
import json
from pathlib import Path

import tokenizers
from msgspec.structs import replace

from tests.frontend.site import CARD, running_site
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.core.aggregator import join
from tokenyard.frontend.core.events import Reasoning, Text, ToolCall
from tokenyard.frontend.inputs.model import Model
from tokenyard.frontend.inputs.planning import plan
from tokenyard.frontend.structured.parsing.parser import Parser
from tokenyard.frontend.structured.parsing.selection import ModelHints, choose_call_formats, choose_reasoning_format
from tokenyard.frontend.text.chat_template import ChatTemplate
from tokenyard.frontend.text.tokenizer import Tokenizer

TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for folder in (importlib.metadata.distribution("trl").locate_file("trl/chat_templates"), Path(__file__).parent)
    for path in sorted(folder.glob("*.jinja"))
}
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
MARKERS = [
    *(f"<{slash}{tag}>" for tag in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")),
    *(f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")),
    *(f"<|tool_call{name}|>" for name in ("s_section_begin", "s_section_end", "_begin", "_argument_begin", "_end")),
    *("｜DSML｜", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_call_start|>"),
    *(f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "python_start", "python_end")),
    *("[THINK]", "[/THINK]", "<function_calls>", "</function_calls>"),
    *("<seed:tool_call>", "</seed:tool_call>", "<minimax:tool_call>", "</minimax:tool_call>"),
]
ROOMY = replace(CARD, vocab_size=50_000, max_model_len=8192)

ASK = {"role": "user", "content": "When is high water?"}
PORT_AND_DAYS = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
BREST = {"port": "Brest", "days": 2}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest", "days": 2}}\n</tool_call>'
THOUGHT = "<think>\nTables needed.\n</think>\n\n"


def tool(name="tide", parameters=PORT_AND_DAYS, **others):
    function = {"name": name, "description": "Tide tables", "parameters": parameters, **others}
    return {"type": "function", "function": function}


def exchange(*every, encode=json.dumps, content=""):
    """A question, an assistant message with a call for each set of arguments, and the calls' results."""
    calls = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": "tide", "arguments": encode(arguments)}}
        for index, arguments in enumerate(every)
    ]
    results = [
        {"role": "tool", "content": "High at 06:10", "name": "tide", "tool_call_id": call["id"]} for call in calls
    ]
    return [ASK, {"role": "assistant", "content": content, "tool_calls": calls}, *results]


@functools.cache
def with_markers(tokenizer, special):
    """The tokenizer with each marker as one token, flagged special or not."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.add_tokens([tokenizers.AddedToken(marker, special=special, normalized=False) for marker in MARKERS])
    return Tokenizer(backend)


@functools.cache
def template(name):
    return ChatTemplate(TEMPLATES[name], name, SPECIAL_TOKENS)


def with_template(model, name, tool_parser=None, reasoning_parser=None, **changes):
    """`model`, with one of trl's templates and the parsers that go with it."""
    hints = ModelHints(None, name, TEMPLATES[name])
    formats = {
        "call_formats": choose_call_formats(tool_parser, hints),
        "reasoning_format": choose_reasoning_format(reasoning_parser, hints),
    }
    return Model(**vars(model) | formats | {"chat_template": template(name)} | changes)


def planned(model, messages=(ASK,), **fields):
    """The plan for a chat request with these messages and fields."""
    call = ChatRequest.decode(json.dumps({"messages": messages, **fields}).encode())
    return plan(call.request(model), model, ROOMY)


@contextlib.contextmanager
def serving(model):
    with running_site(model) as site:
        site.add_worker(ROOMY)
        yield site


def parse(parser_config, *pieces):
    """Parses the pieces. Returns the parts as (kind or tool name, text), and whether they have complete calls."""
    parser = Parser(0, parser_config)
    for piece in pieces:
        parser.push(piece)
    parser.close()
    kinds = {Text: "text", Reasoning: "reasoning"}
    parts = join(parser.drain())
    return [
        (part.name if isinstance(part, ToolCall) else kinds[type(part)], part.text) for part in parts
    ], parser.called


def calls_in(parser_config, text):
    """The (name, arguments) of the calls in `text`, all of which must be complete."""
    parts, called = parse(parser_config, text)
    assert called, parts
    return [(name, json.loads(text)) for name, text in parts if name not in ("text", "reasoning")]
