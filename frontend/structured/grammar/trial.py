"""The subprocess that `checker` runs.

It reads a grammar from stdin and prints it as a worker takes it. If the grammar is bad, it exits with the error.
A schema that is not strict loses the keywords that do not compile or never let a value end. Those are named on stderr.
"""

import functools
import json
import resource
import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias
from urllib.parse import unquote

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

Part: TypeAlias = dict[str, Any]
Keyword: TypeAlias = tuple[Part, str, Any]
"""A schema, and one of its keywords with its value."""

STACK_BYTES = 2 * 2**20
"""Less stack than a worker's thread has, so that a grammar which compiles here also compiles there."""

_OPTIONS = "x-guidance"
_HOLD_NAMED = ("$defs", "definitions", "properties", "patternProperties")
_HOLD_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems", "additionalProperties")
_STRUCTURE = (*_HOLD_NAMED, *_HOLD_LISTED, "$id", "$anchor", "$ref")
_RANKS = {each: -2 for each in _STRUCTURE if not each.startswith("additional")} | {"type": -1, "required": -1}
"""Of keywords that conflict, the one of lowest rank stays, or of equals the outermost. Unlisted ones have rank 0."""
_FALLBACKS = {"patternProperties": "additionalProperties", "prefixItems": "items", "properties": "additionalProperties"}
"""When a keyword here is dropped, so is its fallback, which would otherwise apply to more and forbid too much."""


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
    """Relaxes, in place, the schemas that are not strict and do not compile. Returns any error that remains."""
    schemas = [(part.pop("tool"), part["json_schema"]) for part in parts if "json_schema" in part]
    for _, schema in schemas:
        if schema[_OPTIONS]["lenient"] and _cut_endless_references(schema):
            print("Left out: a $ref that never ends", file=sys.stderr)
    if _compile_error(parts):
        for tool, schema in schemas:
            if problem := _schema_error(schema):
                if not schema[_OPTIONS]["lenient"]:
                    return f"In the tool {tool!r}: {problem}" if tool else problem
                print("Left out:", *sorted(_relax(schema)), file=sys.stderr)
    failed, messages = LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": parts}))
    if not failed and any(schema[_OPTIONS]["lenient"] for _, schema in schemas):
        print(*messages, sep="\n", file=sys.stderr)
    return messages[0] if failed else ""


def _relax(root: Part) -> set[str]:
    """Removes from a schema the keywords that keep it from compiling, and returns their names.

    Most faults lie within one subschema, where they are quick to find. The rest are searched for in the whole.
    """
    nodes, removed = list(_subschemas(root)), set[str]()
    for node in nodes:
        own = {key: value for key, value in node.items() if key not in _STRUCTURE} | {_OPTIONS: root[_OPTIONS]}
        for key in _faults(json.dumps(own)):
            del node[key]
            removed.add(key)
    for node, key, _ in _keep_most(root, nodes):
        node.pop(_FALLBACKS.get(key, key), None)
        removed.add(key)
    return removed


@functools.cache
def _faults(source: str) -> list[str]:
    """The keywords that a schema with no subschemas has to lose."""
    schema = json.loads(source)
    return [key for _, key, _ in _keep_most(schema, [schema])]


def _keep_most(root: Part, nodes: list[Part]) -> list[Keyword]:
    """Empties the subschemas of `root`, puts back each keyword with which it still compiles, and returns the others."""
    keywords = [(node, key, node.pop(key)) for node in nodes for key in list(node) if key != _OPTIONS]
    keywords.sort(key=lambda each: _RANKS.get(each[1], 0))

    def put_back(batch: list[Keyword]) -> list[Keyword]:
        for node, key, value in batch:
            node[key] = value
        if not _schema_error(root):
            return []
        for node, key, _ in batch:
            del node[key]
        half = len(batch) // 2
        return put_back(batch[:half]) + put_back(batch[half:]) if half else batch

    return put_back(keywords)


def _cut_endless_references(root: Part) -> bool:
    """Removes each `$ref` that closes a loop which no value can leave, as in `{"$ref": "#"}`. Returns whether any did.

    Such a schema compiles, but its grammar has a dead end, or nests its values until the answer is cut off.
    """
    nodes = list(_subschemas(root))
    endless = _endless(root, nodes)
    suspects = [(node, node.pop("$ref")) for node in nodes if "$ref" in node and id(node) in endless]
    for node, reference in suspects:
        node["$ref"] = reference
        if _endless(root, nodes):
            del node["$ref"]
    return any("$ref" not in node for node, _ in suspects)


def _endless(root: Part, nodes: list[Part]) -> set[int]:
    """The ids of those subschemas of `root` that no value of finite depth fits."""
    endless = set(map(id, nodes))
    while True:
        count = len(endless)
        for node in reversed(nodes):
            if not any(choices and endless.issuperset(map(id, choices)) for choices in _demands(node, root)):
                endless.discard(id(node))
        if len(endless) == count:
            return endless


def _demands(node: Part, root: Part) -> Iterator[list[Any]]:
    """Yields lists of subschemas. A value fits `node` only if it or a part of it fits one in each list."""

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := node.get(key), list) else []

    yield from (listed("anyOf"), listed("oneOf"), [_target(node.get("$ref"), root)])
    yield from ([each] for each in listed("allOf"))
    if node.get("type") == "object" and isinstance(properties := node.get("properties", {}), dict):
        others = node.get("additionalProperties")
        yield from ([properties.get(key, others)] for key in listed("required") if isinstance(key, str))
    if node.get("type") == "array" and isinstance(least := node.get("minItems"), int) and least > 0:
        yield from ([each] for each in [*listed("prefixItems"), node.get("items")][:least])


def _target(reference: Any, root: Part) -> Any:
    """What a `$ref` points at, if it is a JSON pointer into `root`, and otherwise None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        members = {str(place): each for place, each in enumerate(node)} if isinstance(node, list) else node
        node = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    return node


def _subschemas(root: Part) -> Iterator[Part]:
    """Yields a schema and all those within it, the outer ones first. A malformed subschema is replaced by `true`."""
    pending = deque([root])
    while pending:
        yield (node := pending.popleft())
        for key, value in node.items():
            if key in _HOLD_NAMED and isinstance(value, dict):
                value.update({name: True for name in value if not isinstance(value[name], dict | bool)})
                pending += (each for each in value.values() if isinstance(each, dict))
            elif key in _HOLD_LISTED:
                pending += (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict))


def _schema_error(schema: Part) -> str:
    return _compile_error([{"json_schema": schema}])


def _compile_error(parts: list[Part]) -> str:
    """llguidance's error for a grammar, or "" if it compiles."""
    return LLMatcher.validate_grammar(json.dumps({"grammars": parts}))


if __name__ == "__main__":
    sys.exit(main())
