"""Renders a conversation to the same bytes as transformers' `apply_chat_template`."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NoReturn, TypeAlias

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import msgspec
from msgspec.structs import replace

from ...protocol.errors import SetupError
from ..core.errors import InvalidRequest

INSTRUCTING = ("system", "developer")

Treatment: TypeAlias = Literal["shown", "lost", "refused"]

_WORD = "zqprobe"
_MARK = re.compile(r"80415\d{7}")
_REMEMBERED = 8192


def mark(number: int) -> int:
    """A number to look for in a prompt, in the place of a text or a number. No escaping or change of case alters it."""
    return 80415 * 10**7 + number


class PastFunction(msgspec.Struct, frozen=True):
    name: str
    arguments: Any  # decoded, since most templates would encode a string a second time


class PastCall(msgspec.Struct, frozen=True, tag_field="type", tag="function"):
    id: str | None
    function: PastFunction


class ChatMessage(msgspec.Struct, frozen=True, omit_defaults=True):
    """A message as templates expect it. They test whether a key is present, so an unset one is left out."""

    role: str
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None

    def with_encoded_arguments(self) -> "ChatMessage":
        calls = [
            PastCall(call.id, PastFunction(call.function.name, _to_json(call.function.arguments)))
            for call in self.tool_calls or ()
        ]
        return replace(self, tool_calls=calls)


class TemplateCaps(msgspec.Struct, frozen=True):
    """What a template puts in the prompt, rather than drop or refuse."""

    system: bool
    system_last: bool  # it shows the system message with the last user's turn, and not at the start
    greeting: bool  # given tools, it does not take an assistant's opening turn for the user's
    names: bool  # those of the speakers
    tools: bool
    arguments: Literal["object", "string"] | None  # the form in which it shows past calls
    results: bool
    trained: bool  # it has heard of tools, and does not show results only because it prints any role
    parallel: bool  # several calls in one turn
    preamble: bool  # text in a turn that has calls
    reasoned_preamble: bool  # reasoning as well, in such a turn
    needs: frozenset[str]  # which of a tool's optional keys it cannot do without


class ChatTemplate:
    def __init__(self, source: str, origin: str, special_tokens: Mapping[str, str]) -> None:
        """`origin` says where the source came from; `special_tokens` are variables such as `bos_token`."""
        if not source.strip():
            raise SetupError(f"The chat template in {origin} is empty.")
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"The chat template in {origin} fails at line {error.lineno}: {error.message}") from error
        self._defaults = {"tools": None, "documents": None, **special_tokens}
        self._knows_developer = re.search("""["']developer["']""", source) is not None
        self._treatments: dict[bytes, Treatment] = {}
        self._takes_parts = False
        if _WORD not in self._attempt([ChatMessage("user", _WORD)]):  # as with some templates of models that see images
            self._takes_parts = True
            self._takes_parts = _WORD in self._attempt([ChatMessage("user", _WORD)])
        self.source = source
        self.caps = self._probe()

    def render(self, messages: list[ChatMessage], variables: Mapping[str, Any], field: str = "messages") -> str:
        dicts = msgspec.to_builtins(messages if self._knows_developer else _developer_as_system(messages))
        for message in dicts:
            if "reasoning_content" in message:  # some templates read it by this name
                message["thinking"] = message["reasoning_content"]
            if self._takes_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        try:
            return self._template.render({**self._defaults, **variables, "messages": dicts})
        except Exception as error:  # a template is a program, and may fail in any way on messages it does not expect
            raise InvalidRequest(f"The model's chat template rejects the `{field}`: {error}", field) from error

    def treats(self, messages: list[ChatMessage], tools: list[dict[str, Any]] | None) -> Treatment:
        """Whether the prompt has every `mark` that the turns and tools have. Recent answers are remembered."""
        sent = msgspec.json.encode([messages, tools])
        key = hashlib.blake2b(sent, digest_size=16).digest()
        if (treatment := self._treatments.get(key)) is None:
            prompt = self._attempt(messages, tools=tools)
            lost = set(_MARK.findall(sent.decode())) - set(_MARK.findall(prompt))
            treatment = "refused" if not prompt else "lost" if lost else "shown"
            if len(self._treatments) >= _REMEMBERED:
                self._treatments.clear()
            self._treatments[key] = treatment
        return treatment

    def _attempt(self, messages: list[ChatMessage], **variables: Any) -> str:
        """Nothing if the template refuses."""
        try:
            return self.render(messages, {"add_generation_prompt": True, **variables})
        except InvalidRequest:
            return ""

    def _probe(self) -> TemplateCaps:
        """Renders small conversations, and looks for a word from each in the prompt."""
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]}
        ask, answer, ids = ChatMessage("user", "Hi"), ChatMessage("assistant", "zqanswer"), ("a" * 9, "b" * 9)

        def prompt(*messages: ChatMessage, description: str = "F", without: str = "") -> str:
            function = {"name": "f", "description": description, "parameters": schema}
            function.pop(without, None)
            return self._attempt(list(messages), tools=[{"type": "function", "function": function}])

        def exchange(
            *values: str, encoded: bool, text: str = "", result: str = "OK", thought: str | None = None
        ) -> str:
            calls = [PastCall(id, PastFunction("f", {"x": value})) for id, value in zip(ids, values, strict=False)]
            caller = ChatMessage("assistant", text, reasoning_content=thought, tool_calls=calls or None)
            results = [ChatMessage("tool", result, name="f", tool_call_id=id) for id in ids[: len(calls) or 1]]
            return prompt(ask, caller.with_encoded_arguments() if encoded else caller, *results)

        encoded = _WORD not in exchange(_WORD, encoded=False)
        calls = _WORD in exchange(_WORD, encoded=encoded)
        answered = (
            exchange("", encoded=encoded, result=_WORD) if calls else exchange(encoded=False, text="OK", result=_WORD)
        )
        return TemplateCaps(
            system=_WORD in prompt(ChatMessage("system", _WORD), ask),
            system_last=_WORD in prompt(ChatMessage("system", _WORD), ask, answer, ask).partition(answer.content)[2],
            greeting=prompt(answer, ask) != prompt(replace(answer, role="user"), ask),
            names=_WORD in prompt(replace(ask, name=_WORD)),
            tools=_WORD in prompt(ask, description=_WORD),
            arguments=("string" if encoded else "object") if calls else None,
            results=_WORD in answered,
            trained="tool" in self.source,
            parallel=not calls or exchange(_WORD, _WORD, encoded=encoded).count(_WORD) >= 2,
            preamble=not calls or _WORD in exchange("", encoded=encoded, text=_WORD),
            reasoned_preamble=not calls or bool(exchange("", encoded=encoded, text="OK", thought="OK")),
            needs=frozenset(key for key in ("description", "parameters") if not prompt(ask, without=key)),
        )


def _developer_as_system(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Many templates allow just one system message, so a developer message joins the one that it follows."""
    result: list[ChatMessage] = []
    for message in messages:
        if message.role != "developer":
            result.append(message)
        elif result and result[-1].role == "system":
            result[-1] = ChatMessage("system", f"{result[-1].content}\n\n{message.content}")
        else:
            result.append(ChatMessage("system", message.content))
    return result


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it an instance attribute)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
