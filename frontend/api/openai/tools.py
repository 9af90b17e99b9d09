"""Tools as chat completions have them, on the way in and on the way out."""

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
    """The template is shown each tool as the client wrote it."""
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
    """In a stream, only the first piece of a call has its id and its name."""

    function: CalledFunction
    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None

    @classmethod
    def of(cls, piece: ToolCall | Arguments, streamed: bool) -> Self:
        if isinstance(piece, Arguments):
            return cls(CalledFunction(piece.text), piece.index)
        return cls(CalledFunction(piece.text, piece.name), piece.index if streamed else None, piece.id, "function")
