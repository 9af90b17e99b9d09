"""Builds the grammar of a whole answer: unconstrained reasoning, and then the constrained content or tool calls."""

import llguidance

from ...core.errors import InvalidRequest
from ...text.tokenizer import Tokenizer
from ..parsing.formats import END_THINK, THINK
from ..parsing.parser import ParserConfig, ReasoningState
from .calls import calls_rule
from .checker import checked
from .constraint import Constraint, Grammar, JsonSchema, OneOf, Regex
from .lark import ANY, Lark, either, quote

_MAY_QUOTE = "/(?s:.*)(`|~~~)(?s:.*)/"
_NO_OBJECT = r"/\s*([^\s{](?s:.*))?/"


def build_grammar(
    constraint: Constraint | None, parser_config: ParserConfig, tokenizer: Tokenizer, cache_salt: str
) -> str:
    """Builds and checks the grammar for a request with a constraint, or forced or strict tools. It may take seconds."""
    demands = constraint and not (parser_config.tools and parser_config.tools.forced)
    field = constraint.field if constraint and demands else "tools"
    try:
        return checked(_write(constraint if demands else None, parser_config, tokenizer), cache_salt)
    except (ValueError, RecursionError) as error:
        culprit = f"`{field}` or `tools`" if demands and parser_config.tools else f"`{field}`"
        raise InvalidRequest(f"{culprit} cannot be enforced. {error}", field) from error


def _write(constraint: Constraint | None, parser_config: ParserConfig, tokenizer: Tokenizer) -> str:
    """Writes the grammar in llguidance's JSON form, without checking it."""
    lark, tools, call_format = Lark(tokenizer), parser_config.tools, parser_config.call_formats[0]
    bodies = [_content(lark, constraint)] if constraint else []
    if tools and not (constraint or tools.forced):
        triggers = [each.trigger for each in parser_config.call_formats if each.trigger]
        text = lark.text(triggers, ANY if call_format.trigger else _NO_OBJECT)
        calls = lark.rule(calls_rule(lark, call_format, tools, text if call_format.trigger else None))
        bodies += [text, calls]
        if call_format.trigger:
            # After a backtick or a fence a call may be a quotation, so the answer must be free to close it and go on.
            quoted = calls_rule(lark, call_format, tools, lark.text(triggers, _MAY_QUOTE))
            bodies.append(f"{quoted} {calls}* {text}?")
    elif tools:
        bodies.append(calls_rule(lark, call_format, tools))
    return lark.finish(
        f"{_reasoning(lark, parser_config.reasoning_state) if parser_config.reasoning_state else ''} {either(bodies)}"
    )


def _content(lark: Lark, constraint: Constraint) -> str:
    """The Lark expression for content that meets the constraint."""
    match constraint:
        case JsonSchema():
            return lark.json(constraint.schema)
        case Regex():
            return lark.nested(lark_grammar=f"start: /{llguidance.regex_to_lark(constraint.pattern, '')}/")
        case OneOf():
            return lark.nested(lark_grammar=f"start: {either(map(quote, constraint.texts))}")
        case Grammar():
            return lark.nested(lark_grammar=constraint.source)


def _reasoning(lark: Lark, reasoning_state: ReasoningState) -> str:
    """The Lark expression for the reasoning, with its tags. It is optional unless the prompt has begun it."""
    opening = f'"\\n"? {lark.literal(THINK)}'
    rest = lark.through(lark.text([END_THINK, *reasoning_state.format.other_ends]), END_THINK) + r" /\n\n?/?"
    return f"({opening})? {rest}" if reasoning_state.begun else f"({opening} {rest})?"
