"""The HTTP application: every dialect's routes, and one shape for errors."""

import math
from collections.abc import Mapping

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException

from . import operations
from .errors import RequestError
from .openai import routes as openai
from .openai.replies import ErrorBody
from .responses import JsonResponse
from .schemas import Schemas
from .service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Tokenyard", summary="Language models behind the OpenAI API", redoc_url=None)
    schemas = Schemas(error=ErrorBody)
    for routes in (openai, operations):
        routes.add_routes(app, service, schemas)
    schemas.publish(app)

    def refuse(error: RequestError, headers: Mapping[str, str] | None = None) -> Response:
        service.metrics.refused(error)
        return JsonResponse(ErrorBody.of(error), error.status, headers)

    @app.exception_handler(RequestError)
    async def on_request_error(_: HttpRequest, error: RequestError) -> Response:
        wait_s = error.retry_after_s
        return refuse(error, None if wait_s is None else {"Retry-After": str(max(1, math.ceil(wait_s)))})

    @app.exception_handler(HTTPException)
    async def on_wrong_route(http: HttpRequest, wrong: HTTPException) -> Response:
        error = RequestError(f"{wrong.detail}: {http.method} {http.url.path}. The routes are listed at /docs.")
        error.status = wrong.status_code
        return refuse(error, wrong.headers)

    @app.exception_handler(Exception)
    async def on_bug(_: HttpRequest, __: Exception) -> Response:
        return refuse(RequestError("The server failed unexpectedly. Its log has the details."))

    return app
