"""The API reference at `/docs`: Swagger UI, from the files that fastapi-offline ships, so it needs no other site."""

from importlib.resources import files
from typing import Any

from fastapi import FastAPI

from ...asgi.files import add_files
from ...asgi.middleware import PROBES

_CHAT = {"messages": [{"role": "user", "content": "Hello!"}]}

EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {**_CHAT, "max_tokens": 64},
    "/v1/completions": {"prompt": "The tide is", "max_tokens": 16},
    "/v1/responses": {"input": "Hello!", "max_output_tokens": 64},
    "/v1/responses/compact": {"input": "High water at Brest is at ten past six.", "max_output_tokens": 64},
    "/v1/messages": {**_CHAT, "max_tokens": 64},
    "/v1/messages/count_tokens": _CHAT,
    "/v1/embeddings": {"input": "High water"},
    "/v1/rerank": {"query": "When is high water?", "documents": ["At ten past six.", "The ferry is full."]},
    "/v1/score": {"queries": "When is high water?", "documents": ["At ten past six.", "The ferry is full."]},
    "/completion": {"prompt": "The tide is", "n_predict": 16},
    "/infill": {"input_prefix": "def add(a, b):\n    return ", "input_suffix": "\n", "n_predict": 16},
    "/tokenize": {"prompt": "High water"},
    "/detokenize": {"tokens": [1000, 1001]},
    "/apply-template": _CHAT,
}
"""A body that works as it is, by route. Swagger UI would otherwise offer every field, each with a made-up value."""


def add_routes(app: FastAPI) -> set[str]:
    """Adds the reference, and returns the paths that it loads, which need no key. Call this after `Schemas.publish`."""
    _annotate(app.openapi())
    own, swagger = files(__name__), files("fastapi_offline") / "static"
    assets = [own / "reference.js", swagger / "swagger-ui-bundle.js", swagger / "swagger-ui.css"]
    page = {"/docs": own / "index.html"} | {f"/page/{file.name}": file for file in assets}
    return add_files(app, page, ["img-src 'self' data:"]) | {"/openapi.json"}


def _annotate(document: dict[str, Any]) -> None:
    """Adds the examples to an OpenAPI document, and how a key is sent."""
    for path, example in EXAMPLES.items():
        document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"] = example
    key = {"type": "http", "scheme": "bearer", "description": "An `--api-key` or `--admin-key`, if the server has any."}
    document["components"]["securitySchemes"] = {"key": key}
    document["security"] = [{"key": []}]
    for path in PROBES:
        document["paths"][path]["get"]["security"] = []
