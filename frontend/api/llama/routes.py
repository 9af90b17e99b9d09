"""llama.cpp's own routes."""

import asyncio
from functools import partial

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest

from ...asgi.bodies import decode_body, decoded, read_body
from ...asgi.responses import JsonResponse
from ...asgi.schemas import Schemas
from ...inputs.model import AnyModel, Model
from ...serving.generation import server_name
from ..openai.chat import ChatRequest
from ..service import Service
from .props import Props, describe
from .request import InfillRequest, NativeCompletionRequest
from .tokens import Detokenized, DetokenizeRequest, Templated, Tokenized, TokenizeRequest, apply_template
from .writer import NativeChunk, NativeCompletion, NativeErrorBody

PATHS = {
    "/completion",
    "/completions",
    "/infill",
    "/v1/infill",
    "/tokenize",
    "/detokenize",
    "/apply-template",
    "/props",
    "/v1/props",
}
"""The paths whose errors have llama.cpp's shape."""


def add_routes(app: FastAPI, service: Service, schemas: Schemas) -> None:
    operation = partial(schemas.operation, error=NativeErrorBody)

    @app.post("/completion", openapi_extra=operation(NativeCompletion, NativeCompletionRequest, NativeChunk))
    @app.post("/completions", include_in_schema=False)
    async def native_completion(http: HttpRequest) -> Response:
        """Continues a prompt, in llama.cpp's dialect. Several prompts or completions give an array."""
        return await service.generate(http, NativeCompletionRequest.decode)

    @app.post("/infill", openapi_extra=operation(NativeCompletion, InfillRequest, NativeChunk))
    @app.post("/v1/infill", include_in_schema=False)
    async def infill(http: HttpRequest) -> Response:
        """Writes the code between a prefix and a suffix."""
        return await service.generate(http, InfillRequest.decode)

    @app.post("/tokenize", openapi_extra=operation(Tokenized, TokenizeRequest))
    async def tokenize(http: HttpRequest) -> Response:
        """The token ids of a text, or of the prompt that the same body would give in a chat completion."""
        body = await decoded(raw := await read_body(http), TokenizeRequest.decode)
        model: AnyModel
        if body.messages is None:
            model = service.models_for(http).any(body.model)
            tokens = await asyncio.to_thread(body.text_tokens, model.tokenizer)
        else:
            model = service.models_for(http).generator(body.model, "chat")
            chat = await decoded(raw, ChatRequest.decode)
            conversation = await service.conversation(http, chat, model)
            tokens = await asyncio.to_thread(body.chat_tokens, conversation, chat.parse_special, model)
        card = service.membership.cards.get(model.base_name)
        context = card.max_model_len if card else None
        return JsonResponse(await asyncio.to_thread(body.answer, tokens, model.tokenizer, context))

    @app.post("/detokenize", openapi_extra=operation(Detokenized, DetokenizeRequest))
    async def detokenize(http: HttpRequest) -> Response:
        """The text of some token ids, special ones included."""
        body = await decoded(await read_body(http), partial(decode_body, shape=DetokenizeRequest, unsupported={}))
        return JsonResponse(await asyncio.to_thread(body.answer, service.models_for(http).any(body.model)))

    @app.post("/apply-template", openapi_extra=operation(Templated, ChatRequest))
    async def template(http: HttpRequest) -> Response:
        """The prompt that the same body would give in a chat completion."""
        body = await decoded(await read_body(http), ChatRequest.decode)
        model = service.models_for(http).generator(body.model, body.skill)
        conversation = await service.conversation(http, body, model)
        return JsonResponse(await asyncio.to_thread(apply_template, conversation, body.parse_special, model))

    @app.get("/props", openapi_extra=operation(Props))
    @app.get("/v1/props", include_in_schema=False)
    async def props(http: HttpRequest, model: str | None = None) -> Response:
        """A model's context, template and default settings."""
        chosen, membership = service.models_for(http).any(model), service.membership
        workers, server = len(membership.ready(chosen.base_name)), server_name(membership.simulated(chosen.base_name))
        chosen = service.as_served(chosen) if isinstance(chosen, Model) else chosen
        return JsonResponse(describe(chosen, service.card(chosen), workers, server))
