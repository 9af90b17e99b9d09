"""The routes under `/v1/messages`."""

import asyncio

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from msgspec import Struct

from ...asgi.bodies import decoded, read_body
from ...asgi.responses import JsonResponse
from ...asgi.schemas import Schemas
from ...core.prompts import check_chars
from ...inputs.chat_prompt import chat_prompt
from ..service import Service
from .request import MessagesRequest
from .writer import FaultBody, OutputMessage

PREFIX = "/v1/messages"


class TokenCount(Struct):
    input_tokens: int


def add_routes(app: FastAPI, service: Service, schemas: Schemas) -> None:
    @app.post(PREFIX, openapi_extra=schemas.operation(OutputMessage, MessagesRequest, error=FaultBody))
    async def messages(http: HttpRequest) -> Response:
        """Answers a conversation, in Anthropic's dialect."""
        return await service.generate(http, MessagesRequest.decode)

    @app.post(f"{PREFIX}/count_tokens", openapi_extra=schemas.operation(TokenCount, MessagesRequest, error=FaultBody))
    async def count_tokens(http: HttpRequest) -> Response:
        """The length of the prompt that the same body would give, even if the context has no room for it."""
        body = await decoded(await read_body(http), MessagesRequest.decode)
        model = service.models_for(http).generator(body.model, body.skill)
        conversation = await service.conversation(http, body, model)

        def count() -> int:
            prompt = chat_prompt(conversation, model, "messages", body.parse_special)
            check_chars(len(prompt.text), "messages")
            return len(prompt.tokens())

        return JsonResponse(TokenCount(await asyncio.to_thread(count)))
