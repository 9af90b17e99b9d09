"""Builds the grammar of a whole answer: unconstrained reasoning, and then the constrained content or tool calls."""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import llguidance
from msgspec.structs import replace

from ...core.errors import InvalidRequest
from ...core.tools import Schema, Toolset
from ...text.tokenizer import Tokenizer
from ..parsing.formats import ANALYSIS, CHANNEL, END, MESSAGE, START, ToolCallFormats
from ..parsing.parser import ParserConfig, ReasoningState
from .calls import calls_rule
from .checker import checked
from .constraint import Constraint, Grammar, JsonSchema, OneOf, Regex
from .lark import ANY, Lark, either, quote
from .schemas import outline, root_type

log = logging.getLogger(__name__)

_MAY_QUOTE = "/(?s:.*)(`|~~~)(?s:.*)/"
_FINAL, _PREAMBLE, _NEXT_MESSAGE = f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}commentary{MESSAGE}", f"{START}assistant"

_STEPS: dict[str, Callable[[Schema], Schema]] = {
    "all": lambda schema: schema,
    "the outline": functools.partial(outline, depth=2),
    "the top level": functools.partial(outline, depth=1),
}
"""Ever looser versions of a schema that is not strict, tried in order. If none compiles, its `root_type` is used."""


class Grammars(NamedTuple):
    """A request's grammar, and those that a worker goes on with if it fails in the middle of the answer."""

    first: str
    looser: list[str | None]


def build_grammars(
    constraint: Constraint | None, parser_config: ParserConfig, tokenizer: Tokenizer, cache_salt: str
) -> Grammars:
    """Builds and checks the grammars for a request with a constraint, or forced or strict tools. It may take seconds.

    The loosest grammar is compiled first. It has next to nothing of the schemas that are not strict, so they cannot be
    the cause of its errors, and those are the only errors that refuse a request.
    """
    tools = parser_config.tools
    constraint = None if tools and tools.forced else constraint

    def compiled(cut: Callable[[Schema], Schema]) -> str:
        return checked(_write(*_with_schemas_cut(constraint, parser_config, cut), tokenizer), cache_salt)

    try:
        loosest = compiled(root_type)
    except (ValueError, RecursionError) as error:
        field = constraint.field if constraint else "tools"
        culprit = f"`{field}` or `tools`" if constraint and tools else f"`{field}`"
        raise InvalidRequest(f"{culprit} cannot be enforced. {error}", field) from error
    strict = [tool.strict for tool in (tools.allowed if tools else [])]
    strict += [not isinstance(constraint, JsonSchema) or constraint.strict] if constraint else []
    first = loosest if all(strict) else _tightest(compiled, loosest)
    looser: list[str | None] = [] if first == loosest else [loosest]
    return Grammars(first, looser if any(strict) else [*looser, None])


def _tightest(compiled: Callable[[Callable[[Schema], Schema]], str], loosest: str) -> str:
    """The grammar of the first of `_STEPS` that compiles, or else `loosest`."""
    problems: list[str] = []
    for cut in _STEPS.values():
        try:
            grammar = compiled(cut)
            break
        except (ValueError, RecursionError) as error:
            problems.append(str(error))
    else:
        grammar = loosest
    if problems:
        part = [*_STEPS, "the type"][len(problems)]
        log.warning("Only %s of each schema that is not strict is enforced: %r", part, problems[0])
    return grammar


def _with_schemas_cut(
    constraint: Constraint | None, config: ParserConfig, cut: Callable[[Schema], Schema]
) -> tuple[Constraint | None, ParserConfig]:
    """The same demands, with `cut` applied to each schema that is not strict."""
    if isinstance(constraint, JsonSchema) and not constraint.strict:
        constraint = replace(constraint, schema=cut(constraint.schema))
    if tools := config.tools:
        allowed = [tool if tool.strict else replace(tool, parameters=cut(tool.parameters)) for tool in tools.allowed]
        config = replace(config, tools=replace(tools, allowed=allowed))
    return constraint, config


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
    """Like `_text_and_calls`, for Harmony. A call stops short of `<|call|>`, which is an end-of-sequence token."""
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
        case OneOf():  # as one lexeme, since the parser takes only 2,000 alternatives at a time
            return lark.nested(lark_grammar=f"start: TEXT\nTEXT: {'|'.join(map(quote, constraint.texts))}")
        case Grammar():
            return lark.nested(lark_grammar=constraint.source)


def _reasoning(lark: Lark, reasoning_state: ReasoningState) -> str:
    """The Lark expression for the reasoning, with its tags. It is optional unless the prompt has begun it."""
    format = reasoning_state.format
    before, after = ("", lark.literal(_NEXT_MESSAGE)) if format.harmony else (r'"\n"?', r"/\n\n?/?")
    opening = f"{before} {lark.literal(format.opening)}"
    rest = f"{lark.through(lark.text([format.closing]), format.closing)} {after}"
    return f"({opening})? {rest}" if reasoning_state.begun else f"({opening} {rest})?"
