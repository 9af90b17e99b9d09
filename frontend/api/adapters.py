"""vLLM's routes for loading and unloading an adapter. The supervisor does either, for the whole fleet."""

from typing import Annotated

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.responses import PlainTextResponse
from msgspec import Meta, Struct

from ...protocol.reloading import AdapterChange, LoadAdapter, UnloadAdapter
from ..asgi.bodies import decode_body, read_body
from ..asgi.context import RequestContext
from ..asgi.schemas import Schemas
from ..core.errors import InvalidRequest, Unavailable, UnknownModel
from .reloading import Reload
from .service import Service

_Text = Annotated[str, Meta(min_length=1, max_length=4096)]


class LoadAdapterRequest(Struct):
    lora_name: _Text
    lora_path: _Text  # a folder on the supervisor's machine, or a name on the Hub
    load_inplace: bool = False  # replaces any adapter of this name
    base_model_name: _Text | None = None  # needed only if several models take adapters


class UnloadAdapterRequest(Struct):
    lora_name: _Text


class AdapterRefused(InvalidRequest):
    code = "adapter_refused"


def add_routes(app: FastAPI, service: Service, schemas: Schemas, reload: Reload | None) -> None:
    async def admins_body(http: HttpRequest) -> bytes:
        service.access_policy.require_adapter_admin(RequestContext.of(http).caller)
        return await read_body(http)

    async def carry_out(change: AdapterChange) -> Response:
        if reload is None:
            raise AdapterRefused("This server's adapters cannot change, since it was started for one job.")
        if (outcome := await reload(change)).succeeded:
            return PlainTextResponse(f"Success: {outcome.message}")
        if outcome.cause == "unknown_adapter":
            raise UnknownModel(outcome.message, "lora_name")
        raise (Unavailable if outcome.cause == "no_answer" else AdapterRefused)(outcome.message)

    loading, unloading = schemas.operation(None, LoadAdapterRequest), schemas.operation(None, UnloadAdapterRequest)

    @app.post("/v1/load_lora_adapter", response_class=PlainTextResponse, openapi_extra=loading)
    async def load_adapter(http: HttpRequest) -> Response:
        """Loads an adapter, and answers once every frontend serves it. Takes an admin key, and is off by default."""
        body = decode_body(await admins_body(http), LoadAdapterRequest, {})
        return await carry_out(LoadAdapter(body.lora_name, body.lora_path, body.base_model_name, body.load_inplace))

    @app.post("/v1/unload_lora_adapter", response_class=PlainTextResponse, openapi_extra=unloading)
    async def unload_adapter(http: HttpRequest) -> Response:
        """Unloads an adapter. Its open requests run to their end. Takes an admin key, and is off by default."""
        body = decode_body(await admins_body(http), UnloadAdapterRequest, {})
        return await carry_out(UnloadAdapter(body.lora_name))
