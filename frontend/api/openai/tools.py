"""Tools in chat completions: their definitions in a request, and their calls in a response."""

from typing import Any, Literal, Self, TypeAlias

from msgspec import Struct

from ...asgi.bodies import convert
from ...core.events import Arguments, ToolCall
from ...core.tools import Schema, Tool, Toolset, offer


class Function(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class FunctionTool(Struct, frozen=True):
    function: Function
    type: Literal["function"] = "function"


ToolChoice: TypeAlias = Literal["none", "auto", "required"] | FunctionTool


def toolset(specs: list[dict[str, Any]], choice: ToolChoice, parallel: bool) -> Toolset | None:
    """The tools that the model may call, or None. Each keeps its spec as the client wrote it, for the template."""
    functions = [convert(spec, FunctionTool, f"tools[{index}]").function for index, spec in enumerate(specs)]
    tools = [
        Tool(function.name, function.parameters or {}, bool(function.strict), spec)
        for function, spec in zip(functions, specs, strict=True)
    ]
    named = choice.function.name if isinstance(choice, FunctionTool) else None
    return None if choice == "none" else offer(tools, choice == "required", named, parallel)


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
