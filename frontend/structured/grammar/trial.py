"""The subprocess that `checker` runs.

It reads a grammar from stdin and prints it as a worker takes it. If the grammar is bad, it exits with the error.
"""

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
"""Less stack than a worker's thread has, so that a grammar which compiles here also compiles there."""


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
        problem = thread.submit(_relax_schemas, document["grammars"]).result()
    json.dump(document, sys.stdout)
    return problem or None


def _relax_schemas(parts: list[Part]) -> str:
    """Relaxes, in place, the schemas of non-strict tools that do not compile. Returns any error that remains."""
    owned = [(tool, part) for part in parts if (tool := part.pop("tool", None))]
    if not _compile_error(parts):
        return ""
    for tool, part in owned:
        for schema in _versions(part["json_schema"]):
            if not (problem := _compile_error([{"json_schema": schema}])):
                part["json_schema"] = schema
                break
        else:
            return f"In the tool {tool!r}: {problem}"
    return _compile_error(parts)


def _versions(schema: Part) -> Iterator[Part]:
    """Yields a tool's schema and, unless the tool is strict, ever looser versions of it."""
    yield schema
    if schema["x-guidance"]["lenient"]:
        yield _without_bad_patterns(schema)
        yield {key: schema[key] for key in ("type", "x-guidance") if key in schema}


def _without_bad_patterns(node: Any) -> Any:
    """A copy of a schema without the `pattern` keywords that llguidance cannot compile."""
    match node:
        case {"pattern": str(pattern), **rest} if _is_bad_pattern(pattern):
            return _without_bad_patterns(rest)
        case dict():
            return {key: _without_bad_patterns(value) for key, value in node.items()}
        case list():
            return list(map(_without_bad_patterns, node))
    return node


def _is_bad_pattern(pattern: str) -> bool:
    return bool(_compile_error([{"json_schema": {"type": "string", "pattern": pattern}}]))


def _compile_error(parts: list[Part]) -> str:
    """llguidance's error for a grammar, or "" if it compiles."""
    return LLMatcher.validate_grammar(json.dumps({"grammars": parts}))


if __name__ == "__main__":
    sys.exit(main())
