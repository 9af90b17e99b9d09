"""The state of one HTTP request, from its arrival to its line in the log."""

import logging
import random
import re
import time
from collections.abc import Awaitable

from starlette.requests import Request as HttpRequest
from starlette.types import Message, Scope, Send

from ..core.errors import RequestError
from ..fleet.quotas import Lease
from ..serving.metrics import RequestMetrics
from .access import Caller
from .request_line import RequestLine, milliseconds

log = logging.getLogger(__name__)

_SANE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_IN_SCOPE = "tokenyard.context"


class RequestContext:
    """One request's id, caller, metrics and outcome. It is kept in the ASGI scope, where `of` finds it."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.arrived_s = time.monotonic()
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id", b"")
        self.id = given.decode() if _SANE_ID.fullmatch(given) else random.randbytes(12).hex()
        self.caller = Caller()
        self.request_metrics: RequestMetrics | None = None  # set once the request's model is known
        self.lease: Lease | None = None  # set once the request counts against its key's rate limits
        self.refusal: RequestError | None = None
        self.status: int | None = None  # set once the response has begun
        self._send = send
        scope[_IN_SCOPE] = self

    @staticmethod
    def of(http: HttpRequest) -> "RequestContext":
        context: RequestContext = http.scope[_IN_SCOPE]
        return context

    def send(self, message: Message) -> Awaitable[None]:
        """Wraps the server's `send`, to note the response's status and add its `x-request-id` header."""
        if self.status is None:
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
        return self._send(message)

    def end(self, scope: Scope, route: str) -> None:
        """Releases the request's lease, and logs its line.

        Probes, scrapes and other reads that succeed are logged only at the debug level.
        """
        if self.lease is not None:
            self.lease.release(served=self.request_metrics is not None and self.request_metrics.usage is not None)
        del scope[_IN_SCOPE]  # breaks a reference cycle through the server's own record of the request
        method = scope["method"]
        routine = method != "POST" and self.refusal is None
        if log.isEnabledFor(level := logging.DEBUG if routine else logging.INFO):
            total_ms = milliseconds(time.monotonic() - self.arrived_s)
            line = RequestLine(method, route, int(self.status or 0), self.caller.name, total_ms)
            if self.request_metrics is not None:
                line.add(self.request_metrics)
            if self.refusal is not None:
                line.error = type(self.refusal).__name__
            log.log(level, line, extra={"request_id": self.id})
