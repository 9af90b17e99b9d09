"""What the routes share: the models, the fleet and the metrics, and the way from a body to its answer."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest

from ...protocol.model import ModelCard
from ..asgi.access import AccessPolicy
from ..asgi.bodies import read_body
from ..asgi.context import RequestContext
from ..asgi.responses import GenerationResponse, JsonResponse, departure
from ..core.errors import TokenizerMismatch, Unavailable
from ..fleet.client import FleetClient
from ..inputs.model import AnyModel
from ..inputs.registry import ModelRegistry
from ..inputs.request import plan
from ..serving.dialect import ApiRequest
from ..serving.generation import Generation
from ..serving.metrics import Metrics, RequestMetrics
from ..serving.pooling import pool
from ..serving.pooling_dialect import PoolingApiRequest
from ..settings import Access

Result = TypeVar("Result")

INLINE_BODY_BYTES = 4096
"""A larger body is rendered and tokenized on a thread, so that other streams go on. A smaller one is done sooner."""

INLINE_OUTPUTS = 8192
"""Likewise for writing out the numbers of embeddings."""

MAX_COMPILING = 8
"""Grammars have their own threads, so that slow ones keep no long prompt waiting."""


class Service:
    def __init__(
        self,
        models: Iterable[AnyModel],
        client: FleetClient,
        access: Access | None = None,
        exports_workers: bool = True,
    ) -> None:
        self.registry = ModelRegistry(models)
        self.client = client
        self.membership = client.dispatcher.membership
        self.metrics = Metrics(list(self.registry))
        self.exports_workers = exports_workers
        self.access_policy = AccessPolicy(access or Access())
        self._compilers = ThreadPoolExecutor(MAX_COMPILING)

    @property
    def healthy(self) -> bool:
        """Whether every model has come up, and any can be served now."""
        names = set(self.registry)
        return self.membership.cards.keys() >= names and any(map(self.membership.can_serve, names))

    def card(self, model: AnyModel) -> ModelCard:
        if self.membership.mismatched(model.name):
            raise TokenizerMismatch(model.name)
        if (card := self.membership.cards.get(model.name)) is None:
            raise Unavailable(f"{model.name} is still loading. Try again when /health answers 200.")
        return card

    async def generate(self, http: HttpRequest, decode: Callable[[bytes], ApiRequest]) -> GenerationResponse:
        raw = await read_body(http)
        call = decode(raw)
        model = self.registry.generator(call.model, call.skill)
        request_metrics, card = self._request_metrics(http, model), self.card(model)
        small = len(raw) <= INLINE_BODY_BYTES
        request = await _do(partial(call.request, model), inline=small)
        request = replace(request, cache_salt=RequestContext.of(http).caller.tenant + request.cache_salt)
        if request.constrained:
            planned = await asyncio.get_running_loop().run_in_executor(self._compilers, plan, request, model, card)
        else:
            planned = plan(request, model, card) if small else await asyncio.to_thread(plan, request, model, card)
        generation = Generation(planned, model, card, self.client.dispatcher, request_metrics)
        simulated = self.membership.simulated(model.name)
        return GenerationResponse(generation, partial(call.reply, model), call.stream, simulated)

    async def pool(self, http: HttpRequest, decode: Callable[[bytes], PoolingApiRequest]) -> JsonResponse:
        raw = await read_body(http)
        call = decode(raw)
        model = self.registry.pooler(call.model, call.skill)
        request_metrics, card = self._request_metrics(http, model), self.card(model)
        pooling_inputs = await _do(partial(call.pooling_inputs, model, card), inline=len(raw) <= INLINE_BODY_BYTES)
        outputs = await pool(
            pooling_inputs, model.name, card, self.client.dispatcher, request_metrics, departure(http.receive)
        )
        tokens = sum(len(pooling_input.tokens) for pooling_input in pooling_inputs)
        return await _do(lambda: JsonResponse(call.answer(model, outputs, tokens)), outputs.size <= INLINE_OUTPUTS)

    def _request_metrics(self, http: HttpRequest, model: AnyModel) -> RequestMetrics:
        context = RequestContext.of(http)
        context.request_metrics = RequestMetrics(self.metrics, model.name, context.id, context.arrived_s)
        return context.request_metrics


async def _do(work: Callable[[], Result], inline: bool) -> Result:
    return work() if inline else await asyncio.to_thread(work)
