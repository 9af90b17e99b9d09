"""The state that all routes share, and the steps from a request's body to its response."""

import asyncio
import dataclasses
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest

from ...protocol.model import ModelCard
from ...protocol.shared_counters import SharedCounters
from ..asgi.access import AccessPolicy
from ..asgi.bodies import decoded, read_body
from ..asgi.context import RequestContext
from ..asgi.direct_writes import DirectWrites
from ..asgi.responses import GenerationResponse, JsonResponse, wait_for_disconnect
from ..core.errors import InvalidRequest, TokenizerMismatch, Unavailable
from ..fleet.client import FleetClient
from ..images.loading import ImageLoader
from ..inputs.conversation import Conversation
from ..inputs.model import AnyModel, Model
from ..inputs.planning import plan
from ..inputs.registry import ModelRegistry
from ..serving.dialect import ApiRequest, ChatBody
from ..serving.generation import Generation
from ..serving.metrics import Metrics, RequestMetrics
from ..serving.pooling import pool
from ..serving.pooling_dialect import PoolingApiRequest
from ..settings import Access, ImageSettings

Result = TypeVar("Result")

INLINE_BODY_BYTES = 4096
"""The largest body that is rendered and tokenized on the event loop, where it is done sooner than on a thread.

A larger body goes to a thread, so that other streams go on.
"""

INLINE_OUTPUTS = 8192
"""The most numbers in a pooling response that is encoded on the event loop. A larger response goes to a thread."""

MAX_COMPILING = 8
"""Threads that compile grammars. They are a pool of their own, so that slow grammars keep no long prompt waiting."""


class Service:
    """The models, the connection to the fleet, the metrics and the access policy of one frontend."""

    def __init__(
        self,
        models: Iterable[AnyModel],
        client: FleetClient,
        access: Access | None = None,
        exports_workers: bool = True,
        images: ImageSettings | None = None,
        counters: SharedCounters | None = None,
    ) -> None:
        self.client = client
        self.use_models(ModelRegistry(models))
        client.on_adapters = lambda: self.use_models(self.registry)
        self.membership = client.dispatcher.membership
        self.metrics = Metrics(counters or SharedCounters())
        self.exports_workers = exports_workers
        self.access_policy = AccessPolicy(access or Access())
        self.models_in_use: dict[object, AnyModel] = {}  # by each open request's task, for a reload to wait on
        self.image_loader = ImageLoader(images or ImageSettings())
        self._direct_writes = DirectWrites()
        self._grammar_threads = ThreadPoolExecutor(MAX_COMPILING)
        self.start_series(list(self.registry))

    def use_models(self, models: ModelRegistry) -> None:
        """Serves these models from the next request on, with the fleet's latest adapters."""
        self.registry: ModelRegistry = models.with_adapters(self.client.adapters)

    def use_access(self, access: Access) -> None:
        """Applies these keys and origins from the next request on. New rate limits apply to the usage so far too."""
        self.access_policy.update(access)
        self.client.quotas.update(caller.quota for caller in self.access_policy.callers() if caller.quota)

    def start_series(self, models: list[str]) -> None:
        """Creates the Prometheus series of these models and of every key, so that each is exported from 0."""
        for model in models:
            self.metrics.of_model(model)
        for caller in self.access_policy.callers():
            self.metrics.add_key(caller.name, filter(caller.rights.allows_model, models))

    @property
    def healthy(self) -> bool:
        """Whether every model has been loaded by some worker, and at least one can be served now."""
        names = set(self.registry)
        return self.membership.cards.keys() >= names and any(map(self.membership.can_serve, names))

    @property
    def ready(self) -> bool:
        """Whether a load balancer should send clients to this frontend.

        A lack of workers does not make it unready, since every other frontend lacks them too.
        """
        return self.healthy or (self.client.knows_fleet and not any(map(self.membership.mismatched, self.registry)))

    def models_for(self, http: HttpRequest) -> ModelRegistry:
        """The models that the request's key may use. To that key, the others do not exist."""
        rights = RequestContext.of(http).caller.rights
        return self.registry if rights.models is None else self.registry.only(rights.allows_model)

    def require_operator(self, http: HttpRequest) -> None:
        """Refuses a request that may not change the fleet."""
        context = RequestContext.of(http)
        self.access_policy.require_operator(context.caller, context.headers, http.client.host if http.client else "")

    def card(self, model: AnyModel) -> ModelCard:
        """The card that the model's workers report. Raises if none has loaded it yet, or their tokenizer differs."""
        if self.membership.mismatched(model.base_name):
            raise TokenizerMismatch(model.name)
        if (card := self.membership.cards.get(model.base_name)) is None:
            raise Unavailable(f"{model.name} is still loading. Try again when /health answers 200.")
        return card

    def as_served(self, model: Model) -> Model:
        """The model as requests see it: text-only if its workers have no vision tower, or images are turned off."""
        card = self.membership.cards.get(model.base_name)
        takes_images = self.image_loader.settings.max_count and (card is None or card.takes_images)
        return model if takes_images or not model.image_layout else dataclasses.replace(model, image_layout=None)

    async def conversation(self, http: HttpRequest, body: ChatBody, model: Model) -> Conversation:
        """A body's conversation with its images loaded, for the routes that only render or count a prompt."""
        conversation = await asyncio.to_thread(body.conversation, self.as_served(model))
        return await self._load_images(conversation, RequestContext.of(http).caller.cache_prefix + body.cache_salt)

    async def generate(self, http: HttpRequest, decode: Callable[[bytes], ApiRequest]) -> GenerationResponse:
        """Serves a generation request, whose body `decode` reads in the route's dialect."""
        raw = await read_body(http)
        body = await decoded(raw, decode)
        caller = RequestContext.of(http).caller
        priority = caller.priority(_asked_priority(http, body.priority))
        model = self.models_for(http).generator(body.model, body.skill)
        self._mark_in_use(model)
        request_metrics, card = self._request_metrics(http, model), self.card(model)
        await self._claim_quota(http, request_metrics)
        small = len(raw) <= INLINE_BODY_BYTES
        request = await _run(partial(body.request, self.as_served(model)), inline=small)
        cache_salt = caller.cache_prefix + request.cache_salt
        if isinstance(first := request.prompts[0], Conversation) and first.image_urls:
            request, small = replace(request, prompts=[await self._load_images(first, cache_salt)]), False
        request = replace(request, cache_salt=cache_salt, tenant=caller.tenant, priority=priority)
        make_plan = partial(plan, request, model, card)
        if request.constrained:
            planned = await asyncio.get_running_loop().run_in_executor(self._grammar_threads, make_plan)
        else:
            planned = await _run(make_plan, inline=small)
        if caller.quota is not None:
            tokens = sum(len(choices[0].prompt.tokens) for choices in planned.worker_requests)
            await self._claim_quota(http, request_metrics, tokens)
        generation = Generation(planned, model, card, self.client.dispatcher, request_metrics)
        simulated = self.membership.simulated(model.base_name)
        return GenerationResponse(generation, partial(body.writer, model), body.stream, simulated, self._direct_writes)

    async def pool(self, http: HttpRequest, decode: Callable[[bytes], PoolingApiRequest]) -> JsonResponse:
        """Serves a request for embeddings or reranking, whose body `decode` reads."""
        raw = await read_body(http)
        body = await decoded(raw, decode)
        caller = RequestContext.of(http).caller
        priority = caller.priority(_asked_priority(http, body.priority))
        model = self.models_for(http).pooler(body.model, *body.skills)
        self._mark_in_use(model)
        request_metrics, card = self._request_metrics(http, model), self.card(model)
        await self._claim_quota(http, request_metrics)
        pooling_inputs = await _run(partial(body.pooling_inputs, model, card), inline=len(raw) <= INLINE_BODY_BYTES)
        tokens = sum(len(pooling_input.tokens) for pooling_input in pooling_inputs)
        await self._claim_quota(http, request_metrics, tokens)
        dispatcher, disconnect = self.client.dispatcher, wait_for_disconnect(http.receive)
        outputs = await pool(
            pooling_inputs, model.name, card, caller.tenant, priority, dispatcher, request_metrics, disconnect
        )
        return await _run(lambda: JsonResponse(body.answer(model, outputs, tokens)), outputs.size <= INLINE_OUTPUTS)

    async def _load_images(self, conversation: Conversation, cache_salt: str) -> Conversation:
        urls = conversation.image_urls
        return replace(conversation, images=await self.image_loader.load(urls, cache_salt)) if urls else conversation

    def _mark_in_use(self, model: AnyModel) -> None:
        """Counts a model as in use until the current request ends. The server gives each request a task of its own."""
        task = asyncio.current_task()
        assert task is not None
        self.models_in_use[task] = model
        task.add_done_callback(self.models_in_use.pop)

    def _request_metrics(self, http: HttpRequest, model: AnyModel) -> RequestMetrics:
        context = RequestContext.of(http)
        key, base = context.caller.name, model.base_name
        context.request_metrics = RequestMetrics(self.metrics, key, model.name, context.id, context.arrived_s, base)
        return context.request_metrics

    async def _claim_quota(self, http: HttpRequest, metrics: RequestMetrics, prompt_tokens: int = 0) -> None:
        """Counts a request against its key's limits, if it has any, until it ends. Raises `OverLimit` to refuse it.

        A request claims twice. The first claim has no tokens, and refuses a key before any work is done for it. The
        second replaces it once the prompts are tokenized, so that requests which passed the first together cannot all
        overdraw the bucket. Each claim is a round trip to the router.
        """
        context = RequestContext.of(http)
        if (quota := context.caller.quota) is None:
            return
        if earlier := context.lease:
            context.lease = None
            earlier.release(served=False)
        context.lease = await self.client.quotas.acquire(quota, prompt_tokens, lambda: metrics.completion_tokens)


def _asked_priority(http: HttpRequest, in_body: int) -> int:
    """The priority in vLLM's header, with which a gateway can override its client, or else the body's."""
    if not (header := RequestContext.of(http).headers.get(b"x-vllm-priority", b"").strip()):
        return in_body
    if not re.fullmatch(rb"[-+]?\d{1,18}", header):
        raise InvalidRequest("The header `X-Vllm-Priority` must be a whole number of at most 18 digits.", "priority")
    return int(header)


async def _run(work: Callable[[], Result], inline: bool) -> Result:
    """Runs `work` on the event loop if `inline`, and otherwise on a thread."""
    return work() if inline else await asyncio.to_thread(work)
