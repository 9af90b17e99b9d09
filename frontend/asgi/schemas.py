"""Puts the schemas of msgspec structs into FastAPI's OpenAPI document, which by itself knows only pydantic's."""

from typing import Any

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
        document = app.openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(components)
        app.openapi = lambda: document  # type: ignore[method-assign]  # FastAPI's documented way

    def _content(self, shape: type, media_type: str = "application/json") -> dict[str, Any]:
        self._shapes.append(shape)
        return {media_type: {"schema": {"$ref": _REFERENCE.format(name=shape.__name__)}}}
