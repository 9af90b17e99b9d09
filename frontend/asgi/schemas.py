"""Puts the schemas of msgspec structs into FastAPI's OpenAPI document, which by itself knows only pydantic's.

The docstring under a struct's field describes that field to users, at `/docs` and in the manual's tables.
"""

import ast
import functools
import inspect
import itertools
import sys
from typing import Any, get_args

import msgspec
from fastapi import FastAPI

_REFERENCE = "#/components/schemas/{name}"


class Schemas:
    """Collects the structs that routes take and return. `error` is the error body of a route that names no other."""

    def __init__(self, error: type) -> None:
        self._error = error
        self._shapes: list[type] = []

    def operation(
        self,
        answer: type | None,
        body: type | None = None,
        chunk: type | None = None,
        status: int = 200,
        error: type | None = None,
    ) -> dict[str, Any]:
        """The `openapi_extra` of a route. `chunk` is the shape of its server-sent events, if it can stream.

        An `answer` of None is not JSON, and is left to the route's `response_class`.
        """
        content = self._content(answer) if answer else {}
        content |= self._content(chunk, "text/event-stream") if chunk else {}
        failure = {"description": "An error", "content": self._content(error or self._error)}
        operation: dict[str, Any] = {"responses": {str(status): {"content": content}, "default": failure}}
        if body:
            operation["requestBody"] = {"required": True, "content": self._content(body)}
        return operation

    def publish(self, app: FastAPI) -> None:
        """Adds the collected schemas to `app`'s OpenAPI document. Call this once `app` has all its routes."""
        _, components = msgspec.json.schema_components(self._shapes, ref_template=_REFERENCE)
        for struct in _structs_within(self._shapes):
            for field, text in field_docstrings(struct).items():
                components[struct.__name__]["properties"][field]["description"] = text
        document = app.openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(components)
        app.openapi = lambda: document  # type: ignore[method-assign]  # FastAPI's documented way

    def _content(self, shape: type, media_type: str = "application/json") -> dict[str, Any]:
        self._shapes.append(shape)
        return {media_type: {"schema": {"$ref": _REFERENCE.format(name=shape.__name__)}}}


def field_docstrings(struct: type[msgspec.Struct]) -> dict[str, str]:
    """The docstrings of a struct's fields, inherited ones included, by the fields' names in JSON."""
    found: dict[str, str] = {}
    for base in reversed(struct.__mro__[: struct.__mro__.index(msgspec.Struct)]):
        found |= _attribute_docstrings(base.__module__)[base.__name__]
    return {field.encode_name: found[field.name] for field in msgspec.structs.fields(struct) if field.name in found}


@functools.cache
def _attribute_docstrings(module: str) -> dict[str, dict[str, str]]:
    """For each class of a module, its attributes' docstrings. Python keeps none, so they are read from the source."""
    classes: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            classes[node.name] = {}
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        classes[node.name][name] = " ".join(text.split())
    return classes


def _structs_within(shapes: list[type]) -> set[type[msgspec.Struct]]:
    """The structs among `shapes`, and those that their fields hold at any depth."""
    structs: set[type[msgspec.Struct]] = set()
    waiting: list[Any] = list(shapes)
    while waiting:
        waiting += get_args(shape := waiting.pop())
        if isinstance(shape, type) and issubclass(shape, msgspec.Struct) and shape not in structs:
            structs.add(shape)
            waiting += [field.type for field in msgspec.structs.fields(shape)]
    return structs
