"""What every request passes through: it gets an id, is let in or refused, is answered, and is logged."""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Container, Mapping
from http import HTTPStatus

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ...protocol.faults import trace
from ..core.errors import RequestError
from ..serving.metrics import Metrics
from .access import AccessPolicy
from .context import RequestContext
from .responses import JsonResponse

log = logging.getLogger(__name__)

PROBES = ("/live", "/health")

_CORS_ANSWER = [(b"access-control-expose-headers", b"x-request-id, retry-after, tokenyard-engine")]
_PREFLIGHT_S = 600


class RequestMiddleware:
    """An ASGI application in front of `api`. The paths in `public` hold no data, and take no key.

    FastAPI's middleware, matching and injection would be much of the cost of a short request, so a route that has no
    parameter but the request is looked up here and called directly.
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
        for kind in (RequestError, HTTPException, Exception):
            api.add_exception_handler(kind, self._refuse)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, http = RequestContext(scope, send), HttpRequest(scope, receive)
        method, path = scope["method"], scope["path"]
        try:
            answer: ASGIApp | None = self._admit(context, scope)
            if answer is None:
                endpoint = self._direct.get((method, path))
                answer = self._api if endpoint is None else await endpoint(http)
            await answer(scope, receive, context.send)
        except Exception as error:
            if not isinstance(error, RequestError):
                log.error("A request failed unexpectedly:\n%s", trace(error), extra={"request_id": context.id})
            if context.status is None:
                await (await self._refuse(http, error))(scope, receive, context.send)
        finally:
            # Any other path is the client's own text.
            context.end(scope, path if path in self._paths else getattr(scope.get("route"), "path", "(unknown)"))

    def _admit(self, context: RequestContext, scope: Scope) -> Response | None:
        """Raises the reason for a refusal. Returns the answer to a browser's preflight, which never has a key."""
        access_policy, headers, path = self._access_policy, context.headers, scope["path"]
        if b"origin" in headers:
            context.answer_headers.append((b"vary", b"origin"))
        if (origin := access_policy.check_origin(scope["method"], headers)) is not None:
            context.answer_headers += [(b"access-control-allow-origin", origin), *_CORS_ANSWER]
            if scope["method"] == "OPTIONS" and b"access-control-request-method" in headers:
                return _preflight(headers)
        if path not in PROBES:
            access_policy.check_host(headers, scope["server"][0])
            context.caller = access_policy.identify(headers)
            if path not in self._public:
                access_policy.require_key(context.caller)
        return None

    async def _refuse(self, http: HttpRequest, cause: Exception) -> Response:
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
        RequestContext.of(http).refusal = error
        self._metrics.refused(error)
        return JsonResponse(self._error_body(path, error), error.status, headers)


def _preflight(headers: Mapping[bytes, bytes]) -> Response:
    granted = {
        "access-control-allow-methods": "GET, POST",
        "access-control-allow-headers": headers.get(b"access-control-request-headers", b"").decode("latin-1"),
        "access-control-allow-private-network": "true",
        "access-control-max-age": str(_PREFLIGHT_S),
    }
    return Response(status_code=HTTPStatus.NO_CONTENT, headers=granted)
