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
from .control import unescape
from .image_marks import MARK, content_parts, has_mark, image_mark

INSTRUCTION_ROLES = ("system", "developer")

ProbeOutcome: TypeAlias = Literal["shown", "lost", "refused"]
"""What a template does with a conversation: it renders all of it, drops a part, or raises an error."""

_WORD = "zqprobe"
_SENTINEL = re.compile(r"80415\d{7}")
_MAX_CACHED_PROBES = 8192


def sentinel(number: int) -> int:
    """A number that stands in for a text or a number in a probe, and is then searched for in the prompt.

    It is all digits, so that no escaping or change of case in the template alters it.
    """
    return 80415 * 10**7 + number


class PastFunction(msgspec.Struct, frozen=True):
    """The function and arguments of a `PastCall`."""

    name: str
    arguments: Any  # decoded, since most templates would encode a string a second time


class PastCall(msgspec.Struct, frozen=True, tag_field="type", tag="function"):
    """A tool call in an earlier assistant message, as templates expect it."""

    id: str | None
    function: PastFunction


class ChatMessage(msgspec.Struct, frozen=True, omit_defaults=True):
    """A message as templates expect it. They test whether a key is present, so unset fields are left out."""

    role: str
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None

    def with_encoded_arguments(self) -> "ChatMessage":
        """A copy whose calls have their arguments as a JSON string, for templates that expect that."""
        calls = [
            PastCall(call.id, PastFunction(call.function.name, _to_json(call.function.arguments)))
            for call in self.tool_calls or ()
        ]
        return replace(self, tool_calls=calls)


class TemplateCaps(msgspec.Struct, frozen=True):
    """Which parts of a conversation a chat template renders, rather than drops or refuses, as found by probing."""

    system: bool  # it shows a system message
    system_last: bool  # it shows the system message with the last user message, and not at the start
    assistant_first: bool  # given tools, it does not take an opening assistant message for the user's
    names: bool  # it shows a message's `name`
    tools: bool  # it lists the tools
    arguments: Literal["object", "string"] | None  # the form in which it shows past calls
    results: bool  # it shows tool results
    knows_tools: bool  # its source mentions tools, so it does not show results merely because it prints any role
    parallel: bool  # it shows several calls in one message
    text_with_calls: bool  # it shows the text of a message that has calls
    reasoning_with_calls: bool  # it accepts reasoning as well in such a message
    required_tool_keys: frozenset[str]  # which of a tool's optional keys it cannot do without


class ChatTemplate:
    """A compiled Jinja chat template, and what probing it has shown about its capabilities."""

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
        self._outcomes: dict[bytes, ProbeOutcome] = {}
        self._takes_parts, self._takes_images = False, True
        # Some templates of models that see images show content only if it is a list of parts.
        if _WORD not in self._try_render([ChatMessage("user", _WORD)]):
            self._takes_parts = True
            self._takes_parts = _WORD in self._try_render([ChatMessage("user", _WORD)])
        # Others print a list as Python would, or refuse it.
        with_image = self._try_render([ChatMessage("user", _WORD + image_mark(0))])
        self._takes_images = has_mark(with_image) and "'type'" not in with_image
        self.source = source
        self.caps = self._detect_caps()

    def render(self, messages: list[ChatMessage], variables: Mapping[str, Any], field: str = "messages") -> str:
        """Returns the prompt. If the template fails, raises `InvalidRequest` for the request's `field`."""
        dicts = msgspec.to_builtins(messages if self._knows_developer else _developer_as_system(messages))
        for message in dicts:
            if "reasoning_content" in message:  # some templates read it by this name
                message["thinking"] = message["reasoning_content"]
            if self._takes_images and message["role"] == "user" and has_mark(message["content"]):
                message["content"] = list(content_parts(message["content"]))
            elif self._takes_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        try:
            return self._template.render({**self._defaults, **variables, "messages": dicts})
        except Exception as error:  # a template is a program, and may fail in any way on messages it does not expect
            cause = MARK.sub("", unescape(str(error)))
            raise InvalidRequest(f"The model's chat template rejects the `{field}`: {cause}", field) from error

    def probe(self, messages: list[ChatMessage], tools: list[dict[str, Any]] | None) -> ProbeOutcome:
        """Renders a probe, and says whether every `sentinel` in its messages and tools reaches the prompt.

        Recent results are cached.
        """
        sent = msgspec.json.encode([messages, tools])
        key = hashlib.blake2b(sent, digest_size=16).digest()
        if (outcome := self._outcomes.get(key)) is None:
            prompt = self._try_render(messages, tools=tools)
            lost = set(_SENTINEL.findall(sent.decode())) - set(_SENTINEL.findall(prompt))
            outcome = "refused" if not prompt else "lost" if lost else "shown"
            if len(self._outcomes) >= _MAX_CACHED_PROBES:
                self._outcomes.clear()
            self._outcomes[key] = outcome
        return outcome

    def _try_render(self, messages: list[ChatMessage], **variables: Any) -> str:
        """Renders the messages, or returns "" if the template refuses them."""
        try:
            return self.render(messages, {"add_generation_prompt": True, **variables})
        except InvalidRequest:
            return ""

    def _detect_caps(self) -> TemplateCaps:
        """Finds the template's capabilities by rendering small conversations and searching for a word from each."""
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]}
        ask, answer, ids = ChatMessage("user", "Hi"), ChatMessage("assistant", "zqanswer"), ("a" * 9, "b" * 9)

        def prompt(*messages: ChatMessage, description: str = "F", without: str = "") -> str:
            function = {"name": "f", "description": description, "parameters": schema}
            function.pop(without, None)
            return self._try_render(list(messages), tools=[{"type": "function", "function": function}])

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
            assistant_first=prompt(answer, ask) != prompt(replace(answer, role="user"), ask),
            names=_WORD in prompt(replace(ask, name=_WORD)),
            tools=_WORD in prompt(ask, description=_WORD),
            arguments=("string" if encoded else "object") if calls else None,
            results=_WORD in answered,
            knows_tools="tool" in self.source,
            parallel=not calls or exchange(_WORD, _WORD, encoded=encoded).count(_WORD) >= 2,
            text_with_calls=not calls or _WORD in exchange("", encoded=encoded, text=_WORD),
            reasoning_with_calls=not calls or bool(exchange("", encoded=encoded, text="OK", thought="OK")),
            required_tool_keys=frozenset(key for key in ("description", "parameters") if not prompt(ask, without=key)),
        )


def _developer_as_system(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Turns developer messages into system messages.

    Many templates allow just one system message, so a developer message that follows one is merged into it.
    """
    runs: list[list[ChatMessage]] = []
    for message in messages:
        if message.role == "developer" and runs and runs[-1][0].role in INSTRUCTION_ROLES:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        ChatMessage("system", "\n\n".join(each.content for each in run)) if run[-1].role == "developer" else run[0]
        for run in runs
    ]


class _GenerationTag(jinja2.ext.Extension):
    """Supports `{% generation %}`, which marks the assistant's text for training, by rendering only its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it an instance attribute)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> jinja2.Environment:
    """A sandboxed Jinja environment with the options, filters and functions that transformers gives to templates."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which sorts keys and escapes HTML, unlike the text that models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
