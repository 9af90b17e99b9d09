"""Chooses a model's parsers: by a flag, by what its chat template shows, or by the type in its config."""

import logging
import re
from collections.abc import Callable, Mapping

from msgspec import Struct

from ....protocol.errors import SetupError
from .formats import CALL_FORMATS, END_THINK, REASONING_FORMATS, THINK, ReasoningFormat, ToolCallFormat, ToolCallFormats

log = logging.getLogger(__name__)

_QWEN3 = ("qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next")

TOOL_PARSER_OF = {
    **dict.fromkeys(("qwen2", *_QWEN3), "qwen3"),
    "deepseek_v3": "deepseek_v3",
    "deepseek_v32": "deepseek_v32",
    "kimi_k2": "kimi_k2",
    "kimi_k25": "kimi_k2",
    "glm4": "glm4",
}
REASONING_PARSER_OF = {
    **dict.fromkeys(_QWEN3, "qwen3"),
    "deepseek_v3": "deepseek-r1",  # this and the next only with R1 in the model's name
    "deepseek_v32": "deepseek-r1",
    "nemotron_h": "nano-v3",
}
TOOL_PARSERS = {name: name for name in CALL_FORMATS} | {"hermes": "qwen3", "glm45": "glm4", "glm47": "glm4"}
REASONING_PARSERS = {name: name for name in REASONING_FORMATS} | {"nemotron-v3": "nano-v3"}

_R1 = re.compile("(?<![a-z])r1", re.IGNORECASE)


class ModelHints(Struct, frozen=True):
    model_type: str | None
    name: str
    template: str  # its source


class Verdict(Struct, frozen=True):
    parser: str | None
    reason: str


def choose_call_formats(flag: str | None, hints: ModelHints) -> ToolCallFormats | None:
    """A model with no format of its own is given Qwen's. Of several variants, the template's comes first."""
    parser = _choose("tool", flag, TOOL_PARSERS, TOOL_PARSER_OF, _detect_calls, hints, fallback="qwen3")
    if parser is None:
        return None
    return sorted(CALL_FORMATS[parser], key=lambda call_format: not _shows(hints.template, call_format))


def choose_reasoning_format(flag: str | None, hints: ModelHints) -> ReasoningFormat | None:
    parser = _choose("reasoning", flag, REASONING_PARSERS, REASONING_PARSER_OF, _detect_reasoning, hints)
    if parser is None:
        return None
    format = REASONING_FORMATS[parser]
    return ReasoningFormat(format.starts_inside and THINK not in hints.template, format.other_ends)


def _choose(
    kind: str,
    flag: str | None,
    named: Mapping[str, str],
    parser_of: Mapping[str, str],
    detect: Callable[[ModelHints], Verdict],
    hints: ModelHints,
    fallback: str | None = None,
) -> str | None:
    option = f"--{kind}-parser"
    spelt = {name.replace("_", "-"): parser for name, parser in named.items()}
    if flag is None or flag == "auto":
        verdict = detect(hints)
    elif (parser := spelt.get(flag.replace("_", "-"))) or flag == "none":
        verdict = Verdict(parser, f"{option} says so")
    else:
        raise SetupError(f"There is no {kind} parser {flag!r}. Give {option} auto, none or one of: {', '.join(named)}.")
    if flag == "auto" and verdict.parser is None:
        raise SetupError(
            f"{option} auto found no parser, because {verdict.reason}. The supported model types are: "
            f"{', '.join(parser_of)}. Leave the flag out, or give it one of: {', '.join(named)}."
        )
    if flag is None and verdict.parser is None and fallback:
        verdict = Verdict(fallback, f"that is the fallback, and {verdict.reason}")
    log.info("The %s parser is %s, because %s.", kind, verdict.parser or "none", verdict.reason)
    return verdict.parser


def _detect_calls(hints: ModelHints) -> Verdict:
    for parser, format in CALL_FORMATS.items():
        if call_format := next((call_format for call_format in format if _shows(hints.template, call_format)), None):
            return Verdict(parser, f"the chat template has {' and '.join(call_format.evidence)}")
    return _by_type(TOOL_PARSER_OF, hints)


def _detect_reasoning(hints: ModelHints) -> Verdict:
    verdict = _by_type(REASONING_PARSER_OF, hints)
    if verdict.parser == "deepseek-r1":
        if _R1.search(hints.name):
            return Verdict(verdict.parser, f"{verdict.reason} and the name has R1")
        verdict = Verdict(None, f"{verdict.reason} but the name has no R1")
    if verdict.parser is None and (tag := next((tag for tag in (THINK, END_THINK) if tag in hints.template), None)):
        return Verdict("qwen3", f"the chat template has {tag}")
    return verdict


def _by_type(parser_of: Mapping[str, str], hints: ModelHints) -> Verdict:
    if parser := parser_of.get(hints.model_type or ""):
        return Verdict(parser, f"the model_type is {hints.model_type}")
    return Verdict(None, f"neither the chat template nor the model_type {hints.model_type!r} points to one")


def _shows(template: str, call_format: ToolCallFormat) -> bool:
    return bool(call_format.evidence) and all(text in template for text in call_format.evidence)
