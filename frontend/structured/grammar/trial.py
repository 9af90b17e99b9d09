"""The checker's process. It reads a grammar, and prints it as a worker takes it, or exits with its fault."""

import json
import resource
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

Part: TypeAlias = dict[str, Any]

STACK_BYTES = 2 * 2**20
"""Less than a worker's thread has, so that what fits here fits there."""


def main() -> str | None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    document = json.load(sys.stdin.buffer)
    for part in document["grammars"][1:]:
        if "lark_grammar" in part:
            try:
                part["lark_grammar"] = any_to_lark(part["lark_grammar"])
            except Exception as error:  # the library raises nothing narrower
                return f"It is neither Lark with a `start` rule nor GBNF: {error}"
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        fault = thread.submit(_settle, document["grammars"]).result()
    json.dump(document, sys.stdout)
    return fault or None


def _settle(parts: list[Part]) -> str:
    """The grammar's fault, if it still has one once the schemas of tools that are not strict have been relaxed."""
    owned = [(tool, part) for part in parts if (tool := part.pop("tool", None))]
    if not _fault(parts):
        return ""
    for tool, part in owned:
        for schema in _versions(part["json_schema"]):
            if not (fault := _fault([{"json_schema": schema}])):
                part["json_schema"] = schema
                break
        else:
            return f"In the tool {tool!r}: {fault}"
    return _fault(parts)


def _versions(schema: Part) -> Iterator[Part]:
    """Each asks less than the one before."""
    yield schema
    if schema["x-guidance"]["lenient"]:
        yield _without_bad_patterns(schema)
        yield {key: schema[key] for key in ("type", "x-guidance") if key in schema}


def _without_bad_patterns(node: Any) -> Any:
    match node:
        case {"pattern": str(pattern), **rest} if _fault([{"json_schema": {"type": "string", "pattern": pattern}}]):
            return _without_bad_patterns(rest)
        case dict():
            return {key: _without_bad_patterns(value) for key, value in node.items()}
        case list():
            return list(map(_without_bad_patterns, node))
    return node


def _fault(parts: list[Part]) -> str:
    return LLMatcher.validate_grammar(json.dumps({"grammars": parts}))


if __name__ == "__main__":
    sys.exit(main())
