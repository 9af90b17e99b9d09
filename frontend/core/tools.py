"""The tools that a request offers to the model, in a form that is the same for every API dialect."""

import re
from collections.abc import Iterable
from typing import Any, NoReturn, Self, TypeAlias

from msgspec import Struct

from .errors import InvalidRequest, Unsupported

Schema: TypeAlias = dict[str, Any]

MAX_TOOLS = 2048
MAX_NAME_CHARS = 256

NAME = re.compile(r"""[^\s<>\[\]{}"\\]*""")
"""The characters allowed in a tool's name: all but those with which some tool call format ends a name."""


class Tool(Struct, frozen=True):
    """A function that the model may call. If it is `strict`, a grammar holds its arguments to `parameters`."""

    name: str
    parameters: Schema
    strict: bool
    spec: dict[str, Any]  # what the template is shown: a chat completions tool, with its keys in the client's order

    @classmethod
    def of(cls, name: str, description: str | None, parameters: Schema | None, strict: bool | None) -> Self:
        """Builds a tool from its parts, for a dialect whose tools are not in the chat completions shape."""
        parameters = parameters or {"type": "object", "properties": {}}
        function = {"name": name, "description": description or "", "parameters": parameters}
        return cls(name, parameters, bool(strict), {"type": "function", "function": function})

    def spec_with(self, keys: Iterable[str]) -> dict[str, Any]:
        """Returns the spec with an empty value for each of `keys` that the client left out."""
        function, empty = self.spec["function"], self.of(self.name, None, None, None).spec["function"]
        return self.spec | {
            "function": function | {key: empty[key] for key in sorted(keys) if function.get(key) is None}
        }


class Toolset(Struct, frozen=True):
    """A request's tools, together with its `tool_choice`."""

    offered: list[Tool]  # the prompt lists them all, so that changing `tool_choice` keeps the cached prefix
    allowed: list[Tool]  # those that may be called
    forced: bool  # the answer must be a call
    parallel: bool  # the answer may have several calls

    @property
    def constrained(self) -> bool:
        """Whether calls are held to a grammar."""
        return self.forced or len(self.allowed) < len(self.offered) or any(tool.strict for tool in self.allowed)


def refuse_built_in(kinds: list[str]) -> NoReturn:
    """Refuses a request whose only tools are a provider's built-in ones, whose results the model would make up."""
    raise Unsupported(
        f"`tools` has only built-in tools, which this server lacks: {', '.join(dict.fromkeys(kinds))}. "
        "Offer a function that your program runs instead.",
        "tools",
    )


def offer(tools: list[Tool], forced: bool, named: str | None, parallel: bool) -> Toolset | None:
    """Validates a request's tools and `tool_choice`, and returns None if there are no tools.

    `named` is the tool that must be called exactly once, if the request names one.
    """
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"`tools` has {len(tools)} functions; the limit is {MAX_TOOLS}.", "tools")
    for tool in tools:
        if (chars := len(tool.name)) > MAX_NAME_CHARS:
            raise InvalidRequest(f"`tools` has a name of {chars} characters; the limit is {MAX_NAME_CHARS}.", "tools")
        if not tool.name or not NAME.fullmatch(tool.name):
            raise InvalidRequest(
                f"`tools` has the name {tool.name!r}. Use letters, digits, underscores, hyphens and dots.", "tools"
            )
    if named is not None:
        if not (chosen := [tool for tool in tools if tool.name == named]):
            raise InvalidRequest(f"`tool_choice` names {named!r}, which is not among the `tools`.", "tool_choice")
        return Toolset(tools, chosen, forced=True, parallel=False)
    if forced and not tools:
        raise InvalidRequest("`tool_choice` asks for a call, but `tools` has no function.", "tool_choice")
    return Toolset(tools, tools, forced, parallel) if tools else None


def allow_only(names: list[str], tools: list[Tool], forced: bool, parallel: bool) -> Toolset | None:
    """Like `offer`, for a `tool_choice` that lets the model see all the tools and call only those that it `names`."""
    if unknown := set(names) - {tool.name for tool in tools}:
        raise InvalidRequest(f"`tool_choice` names {min(unknown)!r}, which is not among the `tools`.", "tool_choice")
    toolset, chosen = offer(tools if names else [], forced, None, parallel), set(names)
    return toolset and Toolset(tools, [tool for tool in tools if tool.name in chosen], forced, parallel)
