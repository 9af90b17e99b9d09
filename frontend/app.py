"""The HTTP application: every dialect's routes, and its errors in the dialect's shape."""

import math
from collections.abc import Mapping

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException

from . import operations
from .anthropic import routes as anthropic
from .anthropic.reply import FaultBody
from .encoding import routes as encoding
from .errors import RequestError
from .llama import routes as llama
from .llama.reply import NativeErrorBody
from .openai import routes as openai
from .openai.replies import ErrorBody
from .responses import JsonResponse
from .schemas import Schemas
from .service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Tokenyard", summary="Language models behind the OpenAI API", redoc_url=None)
    schemas = Schemas(error=ErrorBody)
    for routes in (openai, encoding, anthropic, llama, operations):
        routes.add_routes(app, service, schemas)
    schemas.publish(app)

    def refuse(http: HttpRequest, error: RequestError, headers: Mapping[str, str] | None = None) -> Response:
        service.metrics.refused(error)
        return JsonResponse(_error_body(http.url.path, error), error.status, headers)

    @app.exception_handler(RequestError)
    async def on_request_error(http: HttpRequest, error: RequestError) -> Response:
        wait_s = error.retry_after_s
        return refuse(http, error, None if wait_s is None else {"Retry-After": str(max(1, math.ceil(wait_s)))})

    @app.exception_handler(HTTPException)
    async def on_wrong_route(http: HttpRequest, wrong: HTTPException) -> Response:
        error = RequestError(f"{wrong.detail}: {http.method} {http.url.path}. The routes are listed at /docs.")
        error.status = wrong.status_code
        return refuse(http, error, wrong.headers)

    @app.exception_handler(Exception)
    async def on_bug(http: HttpRequest, _: Exception) -> Response:
        return refuse(http, RequestError("The server failed unexpectedly. Its log has the details."))

    return app


def _error_body(path: str, error: RequestError) -> object:
    if path.startswith(anthropic.PREFIX):
        return FaultBody.of(error)
    return NativeErrorBody.of(error) if path in llama.PATHS else ErrorBody.of(error)
