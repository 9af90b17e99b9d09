"""Connects the dispatcher to real sockets and to the event loop's timer."""

import asyncio
import contextlib
import functools
import logging
import random
from collections.abc import Callable, Container, Mapping
from typing import TypeAlias

from ...protocol.adapter_list import AdapterList, AskAdapters
from ...protocol.errors import SetupError
from ...protocol.generation import FromWorker, ToWorker
from ...protocol.quotas import Claim, QuotaUse, Verdict
from ...protocol.reloading import Version
from ...protocol.routing import Fleet, Placement, Route, RouterToFrontend, Subscribe, WorkerId, WorkerInfo
from ...protocol.sockets.dialer import Dialer
from .dispatcher import Dispatcher
from .placer import ROUTER_TIMEOUT_S
from .quotas import Quotas

log = logging.getLogger(__name__)

TICK_S = 0.25

_FromRouter: TypeAlias = RouterToFrontend | Verdict | AdapterList


class FleetClient:
    """Runs a `Dispatcher` on the running loop, and is its `Network`.

    The dispatcher's clock counts ticks, so it stands still while this process is paused. A pause here is therefore not
    mistaken for silence from the workers.
    """

    def __init__(self, router_address: str, tokenizers: Mapping[str, str] | None = None) -> None:
        """`tokenizers` has each model's tokenizer digest. A worker with another digest is not used."""
        self.dispatcher = Dispatcher(self, random.Random(), tokenizers)
        self.quotas = Quotas(self.to_router)
        self.adapters = AdapterList()
        self.on_adapters: Callable[[], None] = lambda: None  # called when `adapters` has changed
        self._loop = asyncio.get_running_loop()
        self._fleet: Fleet | None = None
        self._fleet_arrived = asyncio.Event()
        self._workers: dict[WorkerId, Dialer[FromWorker]] = {}
        self._router: Dialer[_FromRouter] = Dialer(
            router_address, _FromRouter, self._on_router_message, self._on_router_closed
        )
        self._timer: asyncio.Handle = self._loop.call_soon(self._tick, 0.0)

    @property
    def knows_fleet(self) -> bool:
        """Whether a router has ever answered."""
        return self._fleet is not None

    async def fleet(self) -> Fleet | None:
        """Asks the router for the fleet. If the router does not answer in time, returns its last answer."""
        self._fleet_arrived.clear()
        self.to_router(AskAdapters(self.adapters.revision))  # first, so that its answer comes before the `Fleet`
        self.to_router(Subscribe())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ROUTER_TIMEOUT_S):
                await self._fleet_arrived.wait()
        return self._fleet

    def use(self, tokenizers: Mapping[str, str], others: Container[Version], withheld: Container[WorkerId]) -> None:
        """Calls `Membership.use`, and applies it at once to the workers that the router last listed."""
        self.dispatcher.membership.use(tokenizers, others, withheld)
        if self._fleet is not None:
            self.dispatcher.on_router_message(self._fleet)

    def close(self) -> None:
        self._timer.cancel()
        self._router.close()
        for worker in list(self._workers):
            self.disconnect(worker)

    def connect(self, worker: WorkerInfo) -> None:
        def on_disconnect() -> None:
            # Waiting one loop iteration lets in the last deltas of a worker that has finished its streams and left.
            self._loop.call_soon(self._on_worker_closed, worker)

        on_message = functools.partial(self.dispatcher.on_worker_message, worker.id)
        try:
            self._workers[worker.id] = Dialer(worker.address, FromWorker, on_message, on_disconnect)
        except SetupError as error:
            log.warning("Worker %s cannot be used. %s", worker.id, error)
            self._loop.call_soon(self.dispatcher.on_worker_closed, worker.id)

    def disconnect(self, worker: WorkerId) -> None:
        if dialer := self._workers.pop(worker, None):
            dialer.close()

    def to_worker(self, worker: WorkerId, message: ToWorker) -> None:
        if dialer := self._workers.get(worker):
            dialer.post(message)

    def to_router(self, message: Route | Subscribe | Claim | QuotaUse | AskAdapters) -> None:
        self._router.post(message)

    def _on_router_message(self, message: _FromRouter) -> None:
        self.quotas.on_router_heard()
        match message:
            case Placement():
                self.dispatcher.on_router_message(message)
            case Fleet():
                self._fleet = message
                self._fleet_arrived.set()
                self.dispatcher.on_router_message(message)
            case Verdict():
                self.quotas.on_verdict(message)
            case AdapterList():
                self.adapters = message
                self.on_adapters()

    def _on_router_closed(self) -> None:
        self.quotas.on_router_lost()
        self.dispatcher.on_router_closed()

    def _on_worker_closed(self, worker: WorkerInfo) -> None:
        # Each failed redial comes here too. Acting on those would redial with no pause.
        if worker.id in self._workers and self.dispatcher.membership.handles[worker.id].alive:
            # A new socket, so that no `Pong` left in the old one brings the worker back to life.
            self.disconnect(worker.id)
            self.connect(worker)
            self.dispatcher.on_worker_closed(worker.id)

    def _tick(self, now_s: float) -> None:
        self._timer = self._loop.call_later(TICK_S, self._tick, now_s + TICK_S)
        self.dispatcher.tick(now_s)
        self.quotas.tick()
        if self.dispatcher.router_answers:  # otherwise the questions would queue up until the router is back
            self.to_router(AskAdapters(self.adapters.revision))
