"""Builds the HTTP application: the routes of every API dialect, behind one `RequestMiddleware`."""

from fastapi import FastAPI

from .api import adapters, operations, page, reference, reloading
from .api.anthropic import routes as anthropic
from .api.anthropic.writer import FaultBody
from .api.llama import routes as llama
from .api.llama.writer import NativeErrorBody
from .api.openai import routes as openai
from .api.openai.writer import ErrorBody
from .api.pooling import routes as pooling
from .api.service import Service
from .asgi.middleware import RequestMiddleware
from .asgi.schemas import Schemas
from .core.errors import RequestError


def create_app(service: Service, reload: reloading.Reload | None = None) -> RequestMiddleware:
    # FastAPI's own pages for the schemas would load their scripts from other sites.
    api = FastAPI(title="Tokenyard", summary="Language models behind the OpenAI API", docs_url=None, redoc_url=None)
    schemas = Schemas(error=ErrorBody)
    for routes in (openai, pooling, anthropic, llama, operations):
        routes.add_routes(api, service, schemas)
    reloading.add_routes(api, service, schemas, reload)
    adapters.add_routes(api, service, schemas, reload)
    schemas.publish(api)
    public = page.add_routes(api) | reference.add_routes(api)
    return RequestMiddleware(api, service.access_policy, public, service.metrics, _error_body)


def _error_body(path: str, error: RequestError) -> object:
    """The body of an error response, in the shape of the dialect that `path` belongs to."""
    if path.startswith(anthropic.PREFIX):
        return FaultBody.of(error)
    return NativeErrorBody.of(error) if path in llama.PATHS else ErrorBody.of(error)
