"""What the routes share: the models, the fleet and the metrics, and the way from a body to a running generation."""

import asyncio
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request as HttpRequest

from .bodies import read_body
from .dialect import Call
from .errors import InvalidRequest, Unavailable, UnknownModel
from .fleet.client import FleetClient
from .generation import Generation
from .metrics import Meter, Metrics
from .model import Model
from .request import plan
from .responses import GenerationResponse

INLINE_BODY_BYTES = 4096
"""A larger body is rendered and tokenized on a thread, so that other streams go on. A smaller one is done sooner."""

MAX_COMPILING = 8
"""Grammars have their own threads, so that slow ones keep no long prompt waiting."""


class Service:
    def __init__(self, models: Iterable[Model], client: FleetClient) -> None:
        self.models = {model.name: model for model in models}
        self.client = client
        self.membership = client.dispatcher.membership
        self.metrics = Metrics()
        self._compilers = ThreadPoolExecutor(MAX_COMPILING)

    @property
    def healthy(self) -> bool:
        """Whether every model has come up, and any can be served now."""
        return self.membership.cards.keys() >= self.models.keys() and any(map(self.membership.can_serve, self.models))

    def model(self, name: str | None) -> Model:
        served = ", ".join(self.models)
        if name is None and len(self.models) > 1:
            raise InvalidRequest(f"Set `model` to one of: {served}.", "model")
        if name is not None and name not in self.models:
            raise UnknownModel(f"The `model` {name!r} is not served here. Ask for: {served}.", "model")
        return self.models[name or next(iter(self.models))]

    async def generate(self, http: HttpRequest, decode: Callable[[bytes], Call]) -> GenerationResponse:
        arrived_s = time.monotonic()
        raw = await read_body(http)
        call = decode(raw)
        model = self.model(call.model)
        if (card := self.membership.cards.get(model.name)) is None:
            raise Unavailable(f"{model.name} is still loading. Try again when /health answers 200.")

        if len(raw) > INLINE_BODY_BYTES:
            request = await asyncio.to_thread(call.request, model)
        else:
            request = call.request(model)
        if request.constrained or len(raw) > INLINE_BODY_BYTES:
            threads = self._compilers if request.constrained else None
            planned = await asyncio.get_running_loop().run_in_executor(threads, plan, request, model, card)
        else:
            planned = plan(request, model, card)
        generation = Generation(planned, model, self.client.dispatcher, Meter(self.metrics, model.name, arrived_s))
        return GenerationResponse(generation, call.reply(model, self.membership.simulated(model.name)), call.stream)
