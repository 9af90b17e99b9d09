"""Chooses a model's parsers: by a flag, by what its chat template shows, or by the type in its config."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ....protocol.errors import SetupError
from .formats import (
    CALL_FORMATS,
    END_THINK,
    REASONING_FORMATS,
    REASONING_PARSER_ALIASES,
    TOOL_PARSER_ALIASES,
    ReasoningFormat,
    ToolCallFormat,
    ToolCallFormats,
)

log = logging.getLogger(__name__)

_QWEN3 = ("qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next")

TOOL_PARSER_OF = {
    **dict.fromkeys(("qwen2", *_QWEN3), "qwen3"),
    "deepseek_v3": "deepseek_v3",
    "deepseek_v32": "deepseek_v32",
    "kimi_k2": "kimi_k2",
    "kimi_k25": "kimi_k2",
    "glm4": "glm4",
    **dict.fromkeys(("lfm2", "lfm2_moe", "lfm2_vl"), "lfm2"),
}
REASONING_PARSER_OF = {
    **dict.fromkeys(_QWEN3, "qwen3"),
    "deepseek_v3": "deepseek-r1",  # this and the next only with R1 in the model's name
    "deepseek_v32": "deepseek-r1",
    "nemotron_h": "nano-v3",
}


def _by_name(parsers: Iterable[str], aliases: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """The parser that each name stands for: the parsers' own names, and then their aliases."""
    return {name: name for name in parsers} | {alias: name for name in aliases for alias in aliases[name]}


TOOL_PARSERS = _by_name(CALL_FORMATS, TOOL_PARSER_ALIASES)
REASONING_PARSERS = _by_name(REASONING_FORMATS, REASONING_PARSER_ALIASES)

_WITHOUT = {
    "tool": "Forced calls then work, but calls in the model's own format come as content",
    "reasoning": "Its reasoning then comes as content",
}
_R1 = re.compile("(?<![a-z])r1", re.IGNORECASE)


class ModelHints(Struct, frozen=True):
    """What a model's parsers are detected from."""

    model_type: str | None
    name: str
    template: str  # the source of its chat templates


class Selection(Struct, frozen=True):
    """A parser's name, or None for no parser, and the reason for that choice, for the log."""

    parser: str | None
    reason: str


def choose_call_formats(flag: str | None, hints: ModelHints) -> ToolCallFormats | None:
    """The variants of a model's tool call format, with the one that its template writes first.

    A model with no format of its own is given Qwen's. `flag` is the value of --tool-parser.
    """
    parser = _choose("tool", flag, TOOL_PARSERS, TOOL_PARSER_OF, _detect_calls, hints, fallback="qwen3")
    if parser is None:
        return None
    return sorted(CALL_FORMATS[parser], key=lambda call_format: not _shows(hints.template, call_format))


def choose_reasoning_format(flag: str | None, hints: ModelHints) -> ReasoningFormat | None:
    """A model's reasoning format, or None if it has none. `flag` is the value of --reasoning-parser."""
    parser = _choose("reasoning", flag, REASONING_PARSERS, REASONING_PARSER_OF, _detect_reasoning, hints)
    if parser is None:
        return None
    format = REASONING_FORMATS[parser]
    return replace(format, starts_inside=format.starts_inside and format.opening not in hints.template)


def _choose(
    kind: str,
    flag: str | None,
    named: Mapping[str, str],
    parser_of: Mapping[str, str],
    detect: Callable[[ModelHints], Selection],
    hints: ModelHints,
    fallback: str | None = None,
) -> str | None:
    """The name of the parser that the flag asks for, or else that `detect` finds. Logs the reason."""
    option = f"--{kind}-parser"
    normalized = {name.replace("_", "-"): parser for name, parser in named.items()}
    if flag is None or flag == "auto":
        selection = detect(hints)
    elif (parser := normalized.get(flag.replace("_", "-"))) or flag == "none":
        is_alias = parser is not None and parser != flag
        selection = Selection(parser, f"{flag} was asked for" + (", which is another name for it" if is_alias else ""))
    else:
        found = detect(hints)
        advice = (
            f"Leave the flag out to get {found.parser}, because {found.reason}"
            if found.parser
            else f"Leave the flag out to serve the model without it. {_WITHOUT[kind]}"
        )
        raise SetupError(
            f"There is no {kind} parser {flag!r}. {advice}. Or give {option} auto, none or one of: {', '.join(named)}."
        )
    if flag == "auto" and selection.parser is None:
        raise SetupError(
            f"{option} auto found no parser, because {selection.reason}. The supported model types are: "
            f"{', '.join(parser_of)}. Leave the flag out, or give it one of: {', '.join(named)}."
        )
    if flag is None and selection.parser is None and fallback:
        selection = Selection(fallback, f"that is the fallback, and {selection.reason}")
    log.info("The %s parser is %s, because %s.", kind, selection.parser or "none", selection.reason)
    return selection.parser


def _detect_calls(hints: ModelHints) -> Selection:
    for parser, format in CALL_FORMATS.items():
        if call_format := next((call_format for call_format in format if _shows(hints.template, call_format)), None):
            return Selection(parser, f"the chat template has {' and '.join(call_format.evidence)}")
    return _by_type(TOOL_PARSER_OF, hints)


def _detect_reasoning(hints: ModelHints) -> Selection:
    selection = _by_type(REASONING_PARSER_OF, hints)
    if selection.parser == "deepseek-r1":
        if _R1.search(hints.name):
            return Selection(selection.parser, f"{selection.reason} and the name has R1")
        selection = Selection(None, f"{selection.reason} but the name has no R1")
    if selection.parser:
        return selection
    tags = [(parser, format.opening.strip()) for parser, format in REASONING_FORMATS.items()]
    found = (each for each in [*tags, ("qwen3", END_THINK)] if each[1] in hints.template)
    return next((Selection(parser, f"the chat template has {tag}") for parser, tag in found), selection)


def _by_type(parser_of: Mapping[str, str], hints: ModelHints) -> Selection:
    if parser := parser_of.get(hints.model_type or ""):
        return Selection(parser, f"the model_type is {hints.model_type}")
    return Selection(None, f"neither the chat template nor the model_type {hints.model_type!r} points to one")


def _shows(template: str, call_format: ToolCallFormat) -> bool:
    """Whether a template's source has all of a format's `evidence`."""
    return bool(call_format.evidence) and all(text in template for text in call_format.evidence)
