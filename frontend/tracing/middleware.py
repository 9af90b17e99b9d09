"""Opens a span for each request that may reach a worker, within the caller's trace if it sent a `traceparent`."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus

from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..collector import Collector
from ..fleet.observer import current_observer
from .export import Export, Tracers
from .job_trace import JobTrace


@contextlib.contextmanager
def traced(app: ASGIApp, collector: Collector) -> Iterator[ASGIApp]:
    """The application, with its requests traced. Leaving the block sends the last spans."""
    with contextlib.closing(Export(collector)) as export:
        yield TracingMiddleware(app, export.tracers)


class TracingMiddleware:
    """Traces every POST. A span has none of the client's text but the request id, and no key."""

    def __init__(self, app: ASGIApp, tracers: Tracers) -> None:
        self._app = app
        self._tracers = tracers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        caller = TraceContextTextMapPropagator().extract(Headers(scope=scope))
        span = self._tracers.frontend.start_span("POST", caller, SpanKind.SERVER, {"http.request.method": "POST"})

        async def note_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                span.set_attribute("http.response.status_code", message["status"])
                span.set_attribute("gen_ai.request.id", Headers(raw=message["headers"])["x-request-id"])
                if message["status"] >= HTTPStatus.INTERNAL_SERVER_ERROR:
                    span.set_status(StatusCode.ERROR)
            await send(message)

        trace = JobTrace(self._tracers, span)
        token = current_observer.set(trace if span.is_recording() else None)
        try:
            return await self._app(scope, receive, note_and_send)
        finally:
            current_observer.reset(token)
            trace.close()
            if trace.has_job:  # so the path is a route's, and not the client's own text
                span.update_name(f"POST {scope['path']}")
                span.set_attribute("http.route", scope["path"])
            span.end()
