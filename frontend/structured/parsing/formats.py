"""How each family of models writes its calls and its reasoning.

One description serves to parse calls, to build a grammar for them, and to write them into a prompt. The whitespace
in it is what gets written; the parser takes any.
"""

# ruff: noqa: RUF001 (DeepSeek's markers have a full-width bar)

import json
import secrets
import string
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import astuple, replace

from .cursor import words


class Parameters(Struct, frozen=True):
    """Arguments that come one by one: `start` key `middle` value `end`. A string is raw, and all else is JSON."""

    start: str
    middle: str
    end: str
    json_middle: str | None = None  # replaces `middle` before JSON; without it, only the schema tells the two apart
    separator: str = ""


class ToolCallFormat(Struct, frozen=True, kw_only=True):
    """Calls are `opening` call (`separator` call)… `closing`, and a call is `start` name `middle` arguments `end`."""

    evidence: tuple[str, ...] = ()  # a chat template that has all these texts is for a model that writes this
    opening: str = ""
    start: str = ""
    middle: str = ""
    end: str = ""
    separator: str | None = "\n"  # None if a turn has room for only one call
    closing: str = ""
    envelope: str | None = None  # the name and the arguments are one JSON object, with the latter under this key
    parameters: Parameters | None = None  # the arguments are these, or else a JSON object
    numbered: bool = False  # the name is written as the call's id, `functions.NAME:N`
    aside: str | None = None  # a marker that may follow the name, with a word that means nothing here
    forgetful: bool = False  # its models may leave out a parameter's closing tag

    @property
    def trigger(self) -> str:
        """What announces calls. If nothing does, they can come only at the start of the answer."""
        return next(iter(words(self.opening or self.start)), "")

    @property
    def first_line(self) -> str:
        """How its calls begin. Unlike the trigger, which may be a part of other tags, it never recurs within a call."""
        return (self.opening or self.start).strip().partition("\n")[0]

    @property
    def markers(self) -> tuple[str, ...]:
        """All its fixed text."""
        inner = astuple(self.parameters) if self.parameters else ()
        return tuple(filter(None, (self.opening, self.start, self.aside, self.middle, *inner, self.end, self.closing)))

    def head(self, name: str, number: int | str) -> str:
        """All of a call that comes before its arguments."""
        if self.envelope:
            return f'{self.start}{{"name": "{name}", "{self.envelope}": '
        return self.start + (self.call_id(name, number) if self.numbered else name) + self.middle

    @property
    def tail(self) -> str:
        return "}" + self.end if self.envelope else self.end

    def call_id(self, name: str, number: int | str) -> str:
        """`number` counts the calls in the conversation. Mistral's templates insist on nine letters or digits."""
        if self.numbered:
            return f"functions.{name}:{number}"
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def write(self, calls: Iterable[tuple[str, Any]], first_number: int = 0) -> str:
        written = [
            self.head(name, number) + self._write_arguments(arguments) + self.tail
            for number, (name, arguments) in enumerate(calls, first_number)
        ]
        return self.opening + ("\n" if self.separator is None else self.separator).join(written) + self.closing

    def _write_arguments(self, arguments: Any) -> str:
        if (form := self.parameters) is None or not isinstance(arguments, dict):
            return json.dumps(arguments, ensure_ascii=False)
        values = [
            form.middle + value
            if isinstance(value, str)
            else (form.json_middle or form.middle) + json.dumps(value, ensure_ascii=False)
            for value in arguments.values()
        ]
        return "".join(
            form.start + key + value + form.end + form.separator for key, value in zip(arguments, values, strict=True)
        )


ToolCallFormats: TypeAlias = Sequence[ToolCallFormat]
"""A family's variants. All are parsed, and the first is the one that is written."""


def _deepseek(evidence: tuple[str, ...], start: str, middle: str, end: str, separator: str) -> ToolCallFormat:
    return ToolCallFormat(
        evidence=evidence,
        opening="<｜tool▁calls▁begin｜>",
        start="<｜tool▁call▁begin｜>" + start,
        middle=middle,
        end=end + "<｜tool▁call▁end｜>",
        separator=separator,
        closing="<｜tool▁calls▁end｜>",
    )


def _dsml(evidence: tuple[str, ...], tag: str, section: str) -> ToolCallFormat:
    return ToolCallFormat(
        evidence=evidence,
        opening=f"\n\n<{tag}{section}>\n",
        start=f'<{tag}invoke name="',
        middle='">\n',
        parameters=Parameters(
            f'<{tag}parameter name="', '" string="true">', f"</{tag}parameter>", '" string="false">', "\n"
        ),
        end=f"</{tag}invoke>",
        closing=f"\n</{tag}{section}>",
    )


def _glm(evidence: str, gap: str) -> ToolCallFormat:
    parameters = Parameters("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>", separator=gap)
    return ToolCallFormat(
        evidence=(evidence,), start="<tool_call>", middle=gap, parameters=parameters, end="</tool_call>", separator=gap
    )


_SEP = "<｜tool▁sep｜>"
_QWEN_XML = ToolCallFormat(
    evidence=("<function=",),
    start="<tool_call>\n<function=",
    middle=">\n",
    parameters=Parameters("<parameter=", ">\n", "\n</parameter>", separator="\n"),
    end="</function>\n</tool_call>",
    forgetful=True,
)
_KIMI = ToolCallFormat(
    evidence=("<|tool_calls_section_begin|>",),
    opening="<|tool_calls_section_begin|>",
    start="<|tool_call_begin|>",
    numbered=True,
    middle="<|tool_call_argument_begin|>",
    end="<|tool_call_end|>",
    separator="",
    closing="<|tool_calls_section_end|>",
)
_LLAMA = ToolCallFormat(evidence=('"parameters": dictionary of argument',), envelope="parameters", separator=None)
HERMES = ToolCallFormat(evidence=("<tool_call>",), start="<tool_call>\n", envelope="arguments", end="\n</tool_call>")

CALL_FORMATS: dict[str, ToolCallFormats] = {  # in the order in which a template is searched for evidence
    "deepseek_v32": [
        _dsml(("｜DSML｜", "function_calls"), "｜DSML｜", "function_calls"),
        _dsml(("｜DSML｜", "tool_calls>"), "｜DSML｜", "tool_calls"),
        _dsml(("｜DSML｜",), "｜DSML｜ ", "calls"),
    ],
    "deepseek_v3": [_deepseek((_SEP, "```json"), "function" + _SEP, "\n```json\n", "\n```", "\n")],
    "deepseek_v31": [_deepseek((_SEP,), "", _SEP, "", "")],
    "kimi_k2": [_KIMI],
    "glm4": [_glm("</arg_key><arg_value>", ""), _glm("<arg_key>", "\n")],
    "qwen3_coder": [_QWEN_XML, replace(_QWEN_XML, evidence=(), start="<function=")],
    "qwen3": [HERMES],
    "mistral": [
        ToolCallFormat(
            evidence=("[TOOL_CALLS]", "[ARGS]"), start="[TOOL_CALLS]", aside="[CALL_ID]", middle="[ARGS]", separator=""
        ),
        ToolCallFormat(
            evidence=("[TOOL_CALLS]",), opening="[TOOL_CALLS][", envelope="arguments", separator=", ", closing="]"
        ),
    ],
    "llama3_json": [_LLAMA, replace(_LLAMA, evidence=("<|python_tag|>",), start="<|python_tag|>")],
}

THINK, END_THINK = "<think>", "</think>"


class ReasoningFormat(Struct, frozen=True):
    starts_inside: bool = False  # on a template that knows no `<think>`; any other shows it by how the prompt ends
    other_ends: tuple[str, ...] = ()  # markers that end the reasoning and belong to what follows


REASONING_FORMATS = {
    "qwen3": ReasoningFormat(),
    "deepseek-r1": ReasoningFormat(starts_inside=True),
    "nano-v3": ReasoningFormat(starts_inside=True, other_ends=("<tool_call>",)),
}
