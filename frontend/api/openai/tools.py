"""Tools in chat completions: their definitions in a request, and their calls in a response."""

from typing import Any, Literal, Self, TypeAlias

from msgspec import Struct

from ...asgi.bodies import convert
from ...core.errors import Unsupported
from ...core.events import Arguments, ToolCall
from ...core.tools import Schema, Tool, Toolset, allow_only, offer


class Function(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class FunctionTool(Struct, frozen=True):
    function: Function
    type: Literal["function"] = "function"


class AllowedTools(Struct, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class ChosenTools(Struct, frozen=True):
    """A `tool_choice` that names the one function to call, or lists those that may be called."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"It is of type {self.type}, and needs that key too")


ToolChoice: TypeAlias = Literal["none", "auto", "required", "any"] | ChosenTools  # "any" is Mistral's "required"


def toolset(specs: list[dict[str, Any]], choice: ToolChoice, parallel: bool) -> Toolset | None:
    """The tools that the model may call, or None. Each keeps its spec as the client wrote it, for the template."""
    tools = [_tool(spec, f"tools[{index}]") for index, spec in enumerate(specs)]
    match choice:
        case "none":
            return None
        case ChosenTools("allowed_tools", _, AllowedTools(mode, allowed)):
            return allow_only([tool.function.name for tool in allowed], tools, mode == "required", parallel)
        case ChosenTools(_, Function(name)):
            return offer(tools, True, name, parallel)
    return offer(tools, choice != "auto", None, parallel)


def _tool(spec: dict[str, Any], field: str) -> Tool:
    if spec.get("type") == "custom":
        raise Unsupported(f"`{field}` is a custom tool. Offer a function instead, or use /v1/responses.", field)
    function = convert(spec, FunctionTool, field).function
    return Tool(function.name, function.parameters or {}, bool(function.strict), spec)


class CalledFunction(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class MessageToolCall(Struct, omit_defaults=True):
    """A tool call in a response. In a stream, only a call's first delta has its id and its name."""

    function: CalledFunction
    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None

    @classmethod
    def of(cls, delta: ToolCall | Arguments, streamed: bool) -> Self:
        if isinstance(delta, Arguments):
            return cls(CalledFunction(delta.text), delta.index)
        return cls(CalledFunction(delta.text, delta.name), delta.index if streamed else None, delta.id, "function")
