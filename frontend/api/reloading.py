"""The route that asks the fleet to reload. `frontend/revisions.py` applies a reload to this frontend."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from msgspec import Struct

from ...protocol.reloading import AdapterChange, Outcome
from ..asgi.bodies import read_body
from ..asgi.responses import JsonResponse
from ..asgi.schemas import Schemas
from ..core.errors import InvalidRequest
from .service import Service

Reload: TypeAlias = Callable[[AdapterChange | None], Awaitable[Outcome]]
"""Asks the fleet to reload its config or, given an `AdapterChange`, to make only that change."""


class Reloaded(Struct):
    message: str


class ReloadFailed(InvalidRequest):
    """The config is at fault, or a model is. It is a 400, since clients retry after a 409 or any 5xx."""

    code = "reload_failed"


def add_routes(app: FastAPI, service: Service, schemas: Schemas, reload: Reload | None) -> None:
    @app.post("/fleet/reload", openapi_extra=schemas.operation(Reloaded))
    async def reload_fleet(http: HttpRequest) -> Response:
        """Rereads the config, the keys and the certificate, and answers when the fleet has changed to match.

        Takes an admin key, or loopback if none is set.
        """
        service.require_operator(http)
        if http.url.query or bytes(await read_body(http)).strip() not in (b"", b"{}"):
            raise InvalidRequest("A reload takes no body and no query. The server rereads its own files.")
        if reload is None:
            raise ReloadFailed("This server cannot reload, since it was started for one job.")
        if not (outcome := await reload(None)).succeeded:
            raise ReloadFailed(outcome.message)
        return JsonResponse(Reloaded(outcome.message))
