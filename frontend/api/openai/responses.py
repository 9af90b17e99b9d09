"""The body of `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from ...asgi.bodies import convert, decode_body
from ...core.errors import InvalidRequest, Unsupported
from ...core.ranges import CacheSalt, ParseSpecial, Seed, Share, Temperature
from ...core.tools import MAX_NAME_CHARS, Schema, Tool, offer, refuse_built_in
from ...inputs.conversation import Conversation, template_variables
from ...inputs.model import Model, Skill
from ...inputs.request import Request
from ...inputs.reshaping.messages import inline_late_instructions
from ...text.chat_template import ChatMessage, PastCall, PastFunction
from ..opaque import unpack
from .formats import ResponseFormat
from .messages import ContentPart, FunctionCall, joined_text, past_call
from .response_items import ResponseObject, ResponsesWriter, Target

_UNSUPPORTED: Mapping[str, Sequence[object]] = {
    "previous_response_id": [],
    "conversation": [],
    "prompt": [],
    "background": [False],
    "truncation": ["disabled"],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "structured_outputs": [{}],
    **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar")},
}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputItem(Struct, frozen=True):
    """One item of `input`: a message, reasoning, a tool call or a tool call's output."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str | None = None
    input: str = ""
    output: str | list[ContentPart] = ""

    def chat_message(self, place: str) -> ChatMessage:
        name = _qualified(self.namespace, self.name)
        match self.type:
            case "message" if self.role and self.content is not None:
                return ChatMessage(self.role, joined_text(self.content, f"{place}.content"))
            case "message":
                raise InvalidRequest(f"`{place}` is a message, and needs a `role` and `content`.", place)
            case "reasoning":
                shown = joined_text(self.content or self.summary or "", f"{place}.content")
                return ChatMessage("assistant", "", reasoning_content=unpack(self.encrypted_content) or shown)
            case "function_call":
                call = past_call(self.call_id, FunctionCall(name, self.arguments))
                return ChatMessage("assistant", "", tool_calls=[call])
            case "custom_tool_call":
                call = PastCall(self.call_id, PastFunction(name, {"input": self.input}))
                return ChatMessage("assistant", "", tool_calls=[call])
            case "function_call_output" | "custom_tool_call_output":
                return ChatMessage("tool", joined_text(self.output, f"{place}.output"), tool_call_id=self.call_id)
        raise Unsupported(f"This server does not support `{place}`, which is of type {self.type!r}.", place)


class CustomFormat(Struct, frozen=True):
    definition: str | None = None


class ResponseTool(Struct, frozen=True):
    type: str
    name: Annotated[str, Meta(max_length=MAX_NAME_CHARS)] = ""  # limited, as a namespace's name is in each tool's
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[ResponseTool] | None" = None

    def functions(self, namespace: str | None = None) -> Iterator[tuple[Tool, Target]]:
        """Yields this tool, or each in this namespace, as a function for the model and the client's name for it.

        A custom tool becomes a function of one string. A built-in tool, which OpenAI would run itself, is left out.
        """
        name, target = _qualified(namespace, self.name), Target(self.name, namespace, self.type == "custom")
        match self.type:
            case "function":
                yield Tool.of(name, self.description, self.parameters, self.strict), target
            case "custom":
                definition = self.format.definition if self.format else None
                grammar = definition and f"Its input's grammar:\n{definition}"
                yield Tool.of(name, "\n".join(filter(None, [self.description, grammar])), _FREE_TEXT, False), target
            case "namespace":
                about = self.description and f"About {self.name}: {self.description}"
                for tool in self.tools or ():
                    # Only the first tool gets the namespace's description, to keep the prompt short.
                    if about and tool.type in ("function", "custom"):
                        tool, about = replace(tool, description=f"{tool.description or ''}\n{about}".lstrip()), None
                    yield from tool.functions(self.name)


class NamedTool(Struct, frozen=True):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class TextConfig(Struct, frozen=True):
    format: ResponseFormat | None = None


class ReasoningConfig(Struct, frozen=True):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class ResponsesRequest(Struct, frozen=True, kw_only=True):
    model: str | None = None
    stream: bool = False
    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    seed: Seed | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = field(default_factory=lambda: {"format": {"type": "text"}})  # a dict, to be echoed
    reasoning: ReasoningConfig = ReasoningConfig()
    metadata: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    parse_special: ParseSpecial = False
    cache_salt: CacheSalt = ""

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return decode_body(raw, cls, _UNSUPPORTED)

    @property
    def skill(self) -> Skill:
        return "chat"

    def request(self, model: Model) -> Request:
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        history = [ChatMessage("system", self.instructions)] if self.instructions else []
        history += [item.chat_message(f"input[{index}]") for index, item in enumerate(items)]
        choice, tools = self.tool_choice, [tool for tool, _ in self._functions()]
        named = _qualified(choice.namespace, choice.name) if isinstance(choice, NamedTool) else None
        built_in = [tool["type"] for tool in self.tools if tool["type"] != "namespace"]
        if built_in and not tools and choice != "none":
            refuse_built_in(built_in)
        toolset = None if choice == "none" else offer(tools, choice == "required", named, self.parallel_tool_calls)
        variables = template_variables(self.reasoning.effort, self.chat_template_kwargs)
        text_format = convert(self.text, TextConfig, "text").format
        return Request(
            prompts=[Conversation(inline_late_instructions(history), variables, toolset)],
            prompt_field="input",
            parse_special=self.parse_special,
            sampling=model.sampling_with(temperature=self.temperature, top_p=self.top_p),
            seed=self.seed,
            max_tokens=self.max_output_tokens,
            cache_salt=self.cache_salt,
            constraint=text_format.constraint("text.format") if text_format else None,
        )

    def writer(self, model: Model, fingerprint: str) -> ResponsesWriter:
        echoed = {name: getattr(self, name) for name in ResponseObject.echoed}
        summary = self.reasoning.summary
        if summary == "none":  # the SDKs have no such value to read it into
            echoed["reasoning"] = replace(self.reasoning, summary=None)
        targets = {tool.name: target for tool, target in self._functions()}
        return ResponsesWriter(model.name, echoed, targets, None if summary is None else summary != "none")

    def _functions(self) -> Iterator[tuple[Tool, Target]]:
        for index, tool in enumerate(self.tools):
            yield from convert(tool, ResponseTool, f"tools[{index}]").functions()


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
