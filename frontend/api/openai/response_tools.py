"""The tools of `/v1/responses`. The model is shown each as a plain function."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...asgi.bodies import convert
from ...core.errors import InvalidRequest, Unsupported
from ...core.tools import MAX_NAME_CHARS, Schema, Tool, Toolset, allow_only, offer, refuse_built_in

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_FUNCTIONS = ("function", "custom")


class Target(Struct, frozen=True):
    """The client's own name and kind for a tool, which the model was shown as a plain function."""

    name: str
    namespace: str | None = None
    custom: bool = False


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
        name, target = qualified(namespace, self.name), Target(self.name, namespace, self.type == "custom")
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
                    if about and tool.type in _FUNCTIONS:
                        tool, about = replace(tool, description=f"{tool.description or ''}\n{about}".lstrip()), None
                    yield from tool.functions(self.name)


class NamedTool(Struct, frozen=True, omit_defaults=True):
    """A reference to a tool or to a namespace or, as a `tool_choice` of type `allowed_tools`, to several."""

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[NamedTool] | None" = None

    @property
    def key(self) -> tuple[str | None, str | None]:
        """The namespace and the name that this refers to. A whole namespace has no name."""
        return (self.name, None) if self.type == "namespace" else (self.namespace, self.name or "")


ResponseToolChoice: TypeAlias = Literal["none", "auto", "required", "any"] | NamedTool


class ToolEntry(Struct, frozen=True):
    definition: ResponseTool | None = None
    reference: NamedTool | None = None


class ToolUpdate(Struct, frozen=True):
    """The `tools` of a `configuration_update` item."""

    replace: list[ToolEntry] | None = None
    add: list[ToolEntry] | None = None
    remove: list[NamedTool] | None = None


class ToolCatalog:
    """The tools of a request: its `tools`, and then the changes that the items of its `input` make."""

    def __init__(self) -> None:
        self._functions: dict[str, tuple[Tool, Target]] = {}
        self._built_in: list[str] = []
        self._order = itertools.count()
        # For each function, each namespace and all tools: when it was last switched, and whether on.
        self._switches: dict[tuple[str | None, str | None], tuple[int, bool]] = {}

    def define(self, specs: list[dict[str, Any]], field: str) -> None:
        for index, spec in enumerate(specs):
            self._define(convert(spec, ResponseTool, f"{field}[{index}]"))

    def update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self._switch((None, None), False)
        for reference in update.remove or ():
            self._switch(reference.key, False)
        for entry in [*(update.replace or ()), *(update.add or ())]:
            if entry.definition:
                self._define(entry.definition)
            elif entry.reference:
                self._switch(entry.reference.key, True)

    @property
    def targets(self) -> dict[str, Target]:
        """The client's tools, by the names of their functions."""
        return {name: target for name, (_, target) in self._functions.items()}

    def toolset(self, choice: ResponseToolChoice, parallel: bool) -> Toolset | None:
        if choice == "none":
            return None
        if self._built_in and not self._functions:
            refuse_built_in(self._built_in)
        tools = [tool for tool, target in self._functions.values() if self._is_on(target)]
        if not isinstance(choice, NamedTool):
            return offer(tools, choice != "auto", None, parallel)
        if choice.type in _FUNCTIONS:
            return offer(tools, True, qualified(choice.namespace, choice.name or ""), parallel)
        if choice.type != "allowed_tools":
            message = f"`tool_choice` asks for the built-in tool {choice.type}, which this server lacks."
            raise Unsupported(message, "tool_choice")
        keys, targets = {each.key for each in choice.tools or ()}, self.targets
        allowed = [tool.name for tool in tools if not keys.isdisjoint(_keys(targets[tool.name]))]
        if keys and not allowed:
            raise InvalidRequest("`tool_choice` allows none of the functions among the `tools`.", "tool_choice")
        return allow_only(allowed, tools, choice.mode == "required", parallel)

    def _define(self, spec: ResponseTool) -> None:
        if spec.type not in (*_FUNCTIONS, "namespace"):
            self._built_in.append(spec.type)
        for tool, target in spec.functions():
            self._functions[tool.name] = tool, target
            self._switch((target.namespace, target.name), True)

    def _switch(self, key: tuple[str | None, str | None], on: bool) -> None:
        self._switches[key] = next(self._order), on

    def _is_on(self, target: Target) -> bool:
        return max(self._switches[key] for key in _keys(target) if key in self._switches)[1]


def qualified(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


def _keys(target: Target) -> list[tuple[str | None, str | None]]:
    """The keys that cover a tool: its own, its namespace's, and that of all tools."""
    return [(target.namespace, target.name), (target.namespace, None), (None, None)]
