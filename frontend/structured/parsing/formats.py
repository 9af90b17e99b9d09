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
from .literals import GEMMA, PYTHON, Notation

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
"""The markers of gpt-oss's Harmony format."""
FUNCTIONS = "functions."


class Parameters(Struct, frozen=True):
    """The tags around each argument: `start` key `middle` value `end`. A string is raw text, and all else is JSON."""

    start: str
    middle: str
    end: str
    json_middle: str | None = None  # replaces `middle` before JSON; without it, only the schema tells the two apart
    separator: str = ""


class ToolCallFormat(Struct, frozen=True, kw_only=True):
    """How a model writes tool calls.

    Calls are `opening` call (`separator` call)… `closing`, and a call is `start` name `middle` arguments `end`.
    """

    evidence: tuple[str, ...] = ()  # a chat template that has all these texts belongs to this format
    opening: str = ""
    start: str = ""
    middle: str = ""
    end: str = ""
    separator: str | None = "\n"  # None if a message has room for only one call
    closing: str = ""
    envelope: str | None = None  # the name and the arguments are one JSON object, with the latter under this key
    parameters: Parameters | None = None  # the arguments' tags, if they have tags
    notation: Notation | None = None  # how the arguments are written, if neither with tags nor as a JSON object
    unmarked: bool = False  # nothing but the name of a tool on offer tells a call from an answer
    harmony: bool = False  # a call is a message of Harmony's, and `start` and `middle` are one way to write its header
    numbered: bool = False  # the name is written as the call's id, `functions.NAME:N`
    id_marker: str | None = None  # a marker that may follow the name, with an id that is ignored
    may_omit_end_tag: bool = False  # its models may leave out a parameter's closing tag

    @property
    def trigger(self) -> str:
        """The first word of the calls' markup. If there is none, calls can come only at the start of the answer."""
        return "" if self.unmarked or self.harmony else words(self.opening or self.start)[0]

    @property
    def first_line(self) -> str:
        """The first line of the calls' markup. Unlike the trigger, it never recurs in a tag within a call."""
        return (self.opening or self.start).strip().partition("\n")[0]

    @property
    def markers(self) -> tuple[str, ...]:
        """All of the format's fixed texts."""
        inner = astuple(self.parameters) if self.parameters else (self.notation and self.notation.quote,)
        return tuple(
            filter(None, (self.opening, self.start, self.id_marker, self.middle, *inner, self.end, self.closing))
        )

    def head(self, name: str, number: int | str) -> str:
        """The text of a call before its arguments."""
        if self.envelope:
            return f'{self.start}{{"name": "{name}", "{self.envelope}": '
        return self.start + (self.call_id(name, number) if self.numbered else name) + self.middle

    @property
    def tail(self) -> str:
        """The text of a call after its arguments."""
        return "}" + self.end if self.envelope else self.end

    def call_id(self, name: str, number: int | str) -> str:
        """An id for the conversation's call `number`. A random id is nine letters or digits, as Mistral's must be."""
        if self.numbered:
            return f"{FUNCTIONS}{name}:{number}"
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def write(self, calls: Iterable[tuple[str, Any]], first_number: int = 0) -> str:
        """Writes (name, arguments) pairs as a model would, for a prompt."""
        written = [
            self.head(name, number) + self._write_arguments(arguments) + self.tail
            for number, (name, arguments) in enumerate(calls, first_number)
        ]
        return self.opening + ("\n" if self.separator is None else self.separator).join(written) + self.closing

    def _write_arguments(self, arguments: Any) -> str:
        if self.notation and isinstance(arguments, dict):
            return self.notation.write(arguments)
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
"""The variants of a model family's format. All are parsed, and prompts and grammars use the first."""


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


def _glm(evidence: str, whitespace: str) -> ToolCallFormat:
    parameters = Parameters("<arg_key>", f"</arg_key>{whitespace}<arg_value>", "</arg_value>", separator=whitespace)
    return ToolCallFormat(
        evidence=(evidence,),
        start="<tool_call>",
        middle=whitespace,
        parameters=parameters,
        end="</tool_call>",
        separator=whitespace,
    )


_SEP = "<｜tool▁sep｜>"
_QWEN_XML = ToolCallFormat(
    evidence=("<function=",),
    start="<tool_call>\n<function=",
    middle=">\n",
    parameters=Parameters("<parameter=", ">\n", "\n</parameter>", separator="\n"),
    end="</function>\n</tool_call>",
    may_omit_end_tag=True,
)
_SEED = ToolCallFormat(
    evidence=("<seed:tool_call>",),
    start="<seed:tool_call>\n<function=",
    middle=">\n",
    parameters=Parameters("<parameter=", ">", "</parameter>", separator="\n"),
    end="</function>\n</seed:tool_call>",
)
_MINIMAX = ToolCallFormat(
    evidence=("<minimax:tool_call>",),
    opening="<minimax:tool_call>\n",
    start='<invoke name="',
    middle='">\n',
    parameters=Parameters('<parameter name="', '">', "</parameter>", separator="\n"),
    end="</invoke>",
    closing="\n</minimax:tool_call>",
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
_LLAMA = ToolCallFormat(envelope="parameters", separator="; ")
_PYTHONIC = ToolCallFormat(opening="[", notation=PYTHON, separator=", ", closing="]")
_HARMONY = ToolCallFormat(harmony=True, separator=None)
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
    "minimax_m2": [_MINIMAX],
    "seed_oss": [_SEED],
    "qwen3_coder": [_QWEN_XML, replace(_QWEN_XML, evidence=(), start="<function=")],
    "qwen3": [HERMES],
    "mistral": [
        ToolCallFormat(
            evidence=("[TOOL_CALLS]", "[ARGS]"),
            start="[TOOL_CALLS]",
            id_marker="[CALL_ID]",
            middle="[ARGS]",
            separator="",
        ),
        ToolCallFormat(
            evidence=("[TOOL_CALLS]",), opening="[TOOL_CALLS][", envelope="arguments", separator=", ", closing="]"
        ),
    ],
    "llama3_json": [
        replace(_LLAMA, evidence=('"parameters": dictionary of argument',), unmarked=True),
        replace(_LLAMA, evidence=("<|python_tag|>",), opening="<|python_tag|>"),
    ],
    "gemma4": [
        ToolCallFormat(
            evidence=("<|tool_call>",), start="<|tool_call>call:", notation=GEMMA, end="<tool_call|>", separator=""
        )
    ],
    "openai": [
        replace(
            _HARMONY,
            evidence=(CHANNEL, FUNCTIONS),
            start=f"{CHANNEL}commentary to={FUNCTIONS}",
            middle=f" {CONSTRAIN}json{MESSAGE}",
        ),
        replace(_HARMONY, start=f" to={FUNCTIONS}", middle=f"{CHANNEL}commentary json{MESSAGE}"),
    ],
    "lfm2": [
        replace(
            _PYTHONIC, evidence=("<|tool_call_start|>",), opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"
        )
    ],
    "olmo3": [
        ToolCallFormat(
            evidence=("<function_calls>",), opening="<function_calls>", notation=PYTHON, closing="</function_calls>"
        )
    ],
    "pythonic": [
        replace(_PYTHONIC, unmarked=True),
        replace(_PYTHONIC, evidence=("<|python_start|>",), opening="<|python_start|>[", closing="]<|python_end|>"),
    ],
}
TOOL_PARSER_ALIASES = {
    "deepseek_v32": ("deepseek_v4", "deepseek_v41"),
    "glm4": ("glm4_moe", "glm45", "glm47", "ling3", "poolside_v1"),
    "qwen3_coder": ("qwen3_xml", "qwen4", "granite_toolcall_parser", "mimo", "step3p5", "step5"),
    "qwen3": ("hermes", "qwen3_json", "granite4", "ripple"),
    "llama3_json": ("llama4_json",),
    "pythonic": ("llama4_pythonic",),
}
"""vLLM's other names for the formats of calls."""

THINK, END_THINK = "<think>", "</think>"


class ReasoningFormat(Struct, frozen=True, kw_only=True):
    """How a model sets its reasoning apart."""

    opening: str = THINK
    closing: str = END_THINK
    starts_inside: bool = False  # for templates with no opening tag; with others, the prompt's end shows this
    harmony: bool = False  # the reasoning is a message of Harmony's, and what follows it needs a header


ANALYSIS = ReasoningFormat(opening=f"{CHANNEL}analysis{MESSAGE}", closing=END, harmony=True)

REASONING_FORMATS = {
    "qwen3": ReasoningFormat(),
    "deepseek-r1": ReasoningFormat(starts_inside=True),
    "nano-v3": ReasoningFormat(starts_inside=True),
    "gemma4": ReasoningFormat(opening="<|channel>thought\n", closing="<channel|>"),
    "mistral": ReasoningFormat(opening="[THINK]", closing="[/THINK]"),
    "openai_gptoss": ANALYSIS,
    "seed_oss": ReasoningFormat(opening="<seed:think>", closing="</seed:think>"),
}
REASONING_PARSER_ALIASES = {
    "qwen3": (
        *("deepseek_v3", "deepseek_v4", "deepseek_v41", "glm4_moe", "glm45", "glm47", "holo2", "kimi_k2", "ling3"),
        *("mimo", "olmo3", "poolside_v1", "qwen4", "ripple", "zaya"),
    ),
    "deepseek-r1": ("minimax_m2", "minimax_m2_append_think", "step3", "step3p5", "step5"),
    "nano-v3": ("nemotron-v3", "granite_thinking_parser"),
}
"""vLLM's other names for the formats of reasoning."""
