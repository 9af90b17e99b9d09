"""The routes of the OpenAI dialect: completions, chat completions, responses and models."""

import time

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from msgspec import Struct

from ...asgi.responses import JsonResponse
from ...asgi.schemas import Schemas
from ...core.errors import UpgradeRequired
from ...inputs.model import Model, Skill
from ...inputs.registry import ModelRegistry
from ...serving.generation import server_name
from ..service import Service
from .chat import ChatChunk, ChatCompletion, ChatRequest
from .compaction import CompactedResponse
from .completions import Completion, CompletionRequest
from .response_items import ResponseObject
from .responses import CompactRequest, ResponsesRequest


class ModelEntry(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str  # "tokenyard", or "tokenyard-simulated" if the engine is simulated
    max_model_len: int | None  # None until a worker has loaded the model
    skills: list[Skill]
    alias_of: str | None  # the served name, if `id` is another name for that model
    root: str  # an adapter's folder or Hub name; a model's served name
    parent: str | None  # an adapter's base model


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelEntry]


def add_routes(app: FastAPI, service: Service, schemas: Schemas) -> None:
    started = int(time.time())

    def describe(models: ModelRegistry, name: str) -> ModelEntry:
        model = models.any(name)
        card = service.membership.cards.get(model.base_name)
        owner = server_name(service.membership.simulated(model.base_name))
        alias_of = None if name == model.name else model.name
        skills = sorted((service.as_served(model) if isinstance(model, Model) else model).skills)
        adapter = model.adapter if isinstance(model, Model) else None
        root, parent = (adapter.root, adapter.model) if adapter else (model.name, None)
        return ModelEntry(name, started, owner, card.max_model_len if card else None, skills, alias_of, root, parent)

    @app.post("/v1/chat/completions", openapi_extra=schemas.operation(ChatCompletion, ChatRequest, ChatChunk))
    async def chat_completions(http: HttpRequest) -> Response:
        """Answers a conversation."""
        return await service.generate(http, ChatRequest.decode)

    @app.post("/v1/completions", openapi_extra=schemas.operation(Completion, CompletionRequest, Completion))
    async def completions(http: HttpRequest) -> Response:
        """Continues one or more prompts, given as text or as token ids."""
        return await service.generate(http, CompletionRequest.decode)

    @app.post("/v1/responses", openapi_extra=schemas.operation(ResponseObject, ResponsesRequest))
    async def responses(http: HttpRequest) -> Response:
        """Answers a conversation with a list of items, and stores nothing."""
        return await service.generate(http, ResponsesRequest.decode)

    @app.post("/v1/responses/compact", openapi_extra=schemas.operation(CompactedResponse, CompactRequest))
    async def compact(http: HttpRequest) -> Response:
        """Has the model summarise a conversation, and gives the items with which to go on."""
        return await service.generate(http, CompactRequest.decode)

    @app.get("/v1/responses", include_in_schema=False)
    async def responses_over_websocket() -> Response:
        raise UpgradeRequired("This server has no WebSocket for /v1/responses. Send the request with POST.")

    @app.get("/v1/models", openapi_extra=schemas.operation(ModelList))
    async def list_models(http: HttpRequest) -> Response:
        """The models and adapters that are served here, and that the key may use."""
        models, unchecked = service.models_for(http), service.client.adapters.unchecked
        adapters = [each.name for each in models.adapted if each.name not in unchecked]
        names = dict.fromkeys([*models, *models.aliases, *adapters])
        return JsonResponse(ModelList([describe(models, name) for name in names]))

    @app.get("/v1/models/{name:path}", openapi_extra=schemas.operation(ModelEntry))
    async def retrieve_model(name: str, http: HttpRequest) -> Response:
        """One of the models."""
        models = service.models_for(http)
        return JsonResponse(describe(models, models.any(name).name))
