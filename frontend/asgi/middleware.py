"""The middleware that every request passes through: request ids, CORS, access control, error responses and logging."""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Container
from http import HTTPStatus

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ...protocol.faults import trace
from ..core.errors import RequestError
from ..serving.metrics import Metrics
from .access import AccessPolicy
from .context import RequestContext
from .responses import JsonResponse

log = logging.getLogger(__name__)

PROBES = ("/live", "/ready", "/health")


class RequestMiddleware:
    """An ASGI application in front of `api`. The paths in `public` hold no data, and need no key.

    FastAPI's middleware, route matching and dependency injection would be much of the cost of a short request. So a
    route whose only parameter is the request is looked up here, and called directly.
    """

    def __init__(
        self,
        api: FastAPI,
        access_policy: AccessPolicy,
        public: Container[str],
        metrics: Metrics,
        error_body: Callable[[str, RequestError], object],
    ) -> None:
        self._api = api
        self._access_policy = access_policy
        self._public = public
        self._metrics = metrics
        self._error_body = error_body
        routes = [route for route in api.routes if isinstance(route, APIRoute)]
        self._paths = {route.path for route in routes}
        self._direct: dict[tuple[str, str], Callable[[HttpRequest], Awaitable[Response]]] = {
            (method, route.path): route.endpoint
            for route in routes
            if list(inspect.signature(route.endpoint).parameters) == ["http"] and not route.param_convertors
            for method in route.methods or ()
        }
        self._answer_with_cors = CORSMiddleware(
            self._answer,
            allow_origin_regex=".*",  # only requests from an origin that `access_policy` allows are passed to it
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["x-request-id", "retry-after", "tokenyard-engine"],
        )
        for kind in (RequestError, HTTPException, Exception):
            api.add_exception_handler(kind, self._refuse)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, path = RequestContext(scope, send), scope["path"]
        # CORS goes around the check of keys, since a preflight never has a key and a page must be able to read a 401.
        answer = self._answer_with_cors if self._access_policy.allows_origin(context.headers) else self._answer
        try:
            await answer(scope, receive, context.send)
        finally:
            # Only a route's own path is logged. Any other is the client's text.
            context.end(scope, path if path in self._paths else getattr(scope.get("route"), "path", "(unknown)"))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Checks the caller's access and runs the route. An exception becomes an error response, if none has begun."""
        http = HttpRequest(scope, receive)
        context = RequestContext.of(http)
        try:
            self._check_access(context, scope)
            endpoint = self._direct.get((scope["method"], scope["path"]))
            response: ASGIApp = self._api if endpoint is None else await endpoint(http)
            await response(scope, receive, send)
        except Exception as error:
            if not isinstance(error, RequestError):
                log.error("A request failed unexpectedly:\n%s", trace(error), extra={"request_id": context.id})
            # An error from a thread or a task group is in a cycle, which would hold the request until a collection.
            error.__traceback__ = error.__context__ = None
            if context.status is None:
                await (await self._refuse(http, error))(scope, receive, send)

    def _check_access(self, context: RequestContext, scope: Scope) -> None:
        """Identifies the caller, and raises a `RequestError` if the request's origin, host or key is refused."""
        policy, headers, path = self._access_policy, context.headers, scope["path"]
        policy.check_origin(scope["method"], headers)
        if path not in PROBES:
            policy.check_host(headers, scope["server"][0])
            context.caller = policy.identify(headers)
            if path not in self._public:
                policy.require_key(context.caller)

    async def _refuse(self, http: HttpRequest, cause: Exception) -> Response:
        """Makes the error response for an exception, and records the refusal for the log and the metrics."""
        path = http.scope["path"]
        headers: dict[str, str] = {}
        match cause:
            case RequestError():
                error = cause
            case HTTPException():
                error = RequestError(f"{cause.detail}: {http.method} {path}. The routes are listed at /openapi.json.")
                error.status = cause.status_code
                headers.update(cause.headers or {})
            case _:
                error = RequestError("The server failed unexpectedly. Its log has the details.")
        if error.retry_after_s is not None:
            headers["Retry-After"] = str(max(1, math.ceil(error.retry_after_s)))
        if error.status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = "Bearer"
        context = RequestContext.of(http)
        context.refusal = error
        self._metrics.refused(error, context.caller.name)
        return JsonResponse(self._error_body(path, error), error.status, headers)
