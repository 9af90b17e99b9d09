"""Builds the grammar of a whole answer: unconstrained reasoning, and then the constrained content or tool calls."""

import logging

import llguidance
from msgspec.structs import replace

from ...core.errors import InvalidRequest
from ...core.tools import Toolset
from ...text.tokenizer import Tokenizer
from ..parsing.formats import ANALYSIS, CHANNEL, END, MESSAGE, START, ToolCallFormats
from ..parsing.parser import ParserConfig, ReasoningState
from .calls import calls_rule
from .checker import TooComplex, checked
from .constraint import Constraint, Grammar, JsonSchema, OneOf, Regex
from .lark import ANY, Lark, either, quote
from .schemas import outline

log = logging.getLogger(__name__)

_MAY_QUOTE = "/(?s:.*)(`|~~~)(?s:.*)/"
_FINAL, _PREAMBLE, _NEXT_MESSAGE = f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}commentary{MESSAGE}", f"{START}assistant"


def build_grammar(
    constraint: Constraint | None, parser_config: ParserConfig, tokenizer: Tokenizer, cache_salt: str
) -> str:
    """Builds and checks the grammar for a request with a constraint, or forced or strict tools. It may take seconds."""
    constraint = None if parser_config.tools and parser_config.tools.forced else constraint
    field = constraint.field if constraint else "tools"
    try:
        try:
            return checked(_write(constraint, parser_config, tokenizer), cache_salt)
        except (TooComplex, RecursionError) as error:
            if (outlines := _outlines(constraint, parser_config)) is None:
                raise
            grammar = checked(_write(*outlines, tokenizer), cache_salt)
            log.warning("Only the outline of a request's schemas is enforced. %s", error)
            return grammar
    except (ValueError, RecursionError) as error:
        culprit = f"`{field}` or `tools`" if constraint and parser_config.tools else f"`{field}`"
        raise InvalidRequest(f"{culprit} cannot be enforced. {error}", field) from error


def _outlines(constraint: Constraint | None, config: ParserConfig) -> tuple[Constraint | None, ParserConfig] | None:
    """The same demands, with each schema that is not strict cut to its outline. None if there is no such schema."""
    allowed = config.tools.allowed if config.tools else []
    if isinstance(constraint, JsonSchema) and not constraint.strict:
        constraint = replace(constraint, schema=outline(constraint.schema))
    elif all(tool.strict for tool in allowed):
        return None
    allowed = [tool if tool.strict else replace(tool, parameters=outline(tool.parameters)) for tool in allowed]
    return constraint, replace(config, tools=config.tools and replace(config.tools, allowed=allowed))


def _write(constraint: Constraint | None, parser_config: ParserConfig, tokenizer: Tokenizer) -> str:
    """Writes the grammar in llguidance's JSON form, without checking it."""
    lark, tools, call_formats = Lark(tokenizer), parser_config.tools, parser_config.call_formats
    content = _content(lark, constraint) if constraint else None
    if tools and call_formats[0].harmony:
        answer = _messages(lark, content, tools, call_formats)
    else:
        header = lark.literal(_FINAL) if parser_config.harmony else ""
        answer = f"{header} {_text_and_calls(lark, content, tools, call_formats) if tools else content}"
    state = parser_config.reasoning_state
    if parser_config.harmony:
        state = ReasoningState(ANALYSIS, begun=bool(state and state.begun))
    return lark.finish(f"{_reasoning(lark, state) if state else ''} {answer}")


def _text_and_calls(lark: Lark, content: str | None, tools: Toolset, call_formats: ToolCallFormats) -> str:
    """The expression for calls or, unless those are forced, for `content`. With no `content`, text is free."""
    call_format = call_formats[0]
    if content or tools.forced:
        return either(filter(None, [content, calls_rule(lark, call_format, tools)]))
    triggers = [each.trigger for each in call_formats if each.trigger]
    if not call_format.trigger:  # the lexer cannot look ahead, so a text must differ from a call at its first character
        bracket = (call_format.opening or "{")[0]
        text = lark.text(triggers, rf"/\s*([^\s\{bracket}](?s:.*))?/")
        return either([text, calls_rule(lark, call_format, tools)])
    text = lark.text(triggers, ANY)
    calls = lark.rule(calls_rule(lark, call_format, tools, text))
    # After a backtick or a fence a call may be a quotation, so the answer must be free to close it and go on.
    quoted = calls_rule(lark, call_format, tools, lark.text(triggers, _MAY_QUOTE))
    return either([text, calls, f"{quoted} {calls}* {text}?"])


def _messages(lark: Lark, content: str | None, tools: Toolset, call_formats: ToolCallFormats) -> str:
    """The same as Harmony's messages. A call stops short of `<|call|>`, which is an end-of-sequence token."""
    call = either(calls_rule(lark, call_format, tools) for call_format in call_formats)
    if tools.forced:
        return call
    final = either([f"{lark.literal(_FINAL)} {content or lark.text([])}", call])
    preamble = f"{lark.literal(_PREAMBLE)} {lark.through(lark.text([END]), END)} {lark.literal(_NEXT_MESSAGE)}"
    return final if content else f"({preamble})? {final}"


def _content(lark: Lark, constraint: Constraint) -> str:
    """The Lark expression for content that meets the constraint."""
    match constraint:
        case JsonSchema():
            return lark.json(constraint.schema, constraint.strict)
        case Regex():
            return lark.nested(lark_grammar=f"start: /{llguidance.regex_to_lark(constraint.pattern, '')}/")
        case OneOf():
            return lark.nested(lark_grammar=f"start: {either(map(quote, constraint.texts))}")
        case Grammar():
            return lark.nested(lark_grammar=constraint.source)


def _reasoning(lark: Lark, reasoning_state: ReasoningState) -> str:
    """The Lark expression for the reasoning, with its tags. It is optional unless the prompt has begun it."""
    format = reasoning_state.format
    before, after = ("", lark.literal(_NEXT_MESSAGE)) if format.harmony else (r'"\n"?', r"/\n\n?/?")
    opening = f"{before} {lark.literal(format.opening)}"
    rest = f"{lark.through(lark.text([format.closing]), format.closing)} {after}"
    return f"({opening})? {rest}" if reasoning_state.begun else f"({opening} {rest})?"
