"""The router's socket and clock."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections import Counter
from functools import partial
from typing import TypeAlias

from ..protocol.adapter_list import AdapterList, AskAdapters
from ..protocol.quotas import Claim, QuotaUse
from ..protocol.reloading import Directive, FrontendStatus, Relayed, ReloadRequest
from ..protocol.routing import (
    SILENCE_S,
    CacheEvents,
    Disaggregate,
    Fleet,
    Hello,
    Load,
    Route,
    Subscribe,
    ToRouter,
)
from ..protocol.sockets.listener import Listener, Peer
from .core import Router
from .exporter import exporting
from .ledger import Ledger
from .policy import least_delay
from .relay import Relay

log = logging.getLogger(__name__)

TICK_S = 0.25

_Incoming: TypeAlias = ToRouter | Relayed | Claim | QuotaUse | AdapterList | AskAdapters


class RouterServer:
    """Serves a `Router` on the running loop.

    The clock counts timer ticks, so it stops while the process is paused. A router that wakes from a pause therefore
    does not expire every worker for having been silent.
    """

    def __init__(self, listening: socket.socket, disaggregate: Disaggregate = "auto") -> None:
        self._router = Router(partial(least_delay, disaggregate=disaggregate))
        self._now_s = 0.0
        self._subscribers: dict[Peer, float] = {}  # and when each subscription ends
        self._published_version = self._router.fleet_version
        self._relay = Relay()
        self._adapters: AdapterList | None = None  # a copy, for frontends that start while the supervisor is down
        self._ledger = Ledger()  # on the real clock, since its limits are by the minute
        self._deaths: Counter[str] = Counter()  # by model
        self._listener: Listener[_Incoming] = Listener(listening, _Incoming, self._receive)
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        self.address = self._listener.address

    async def fleet(self) -> Fleet:
        return self._fleet()

    def close(self) -> None:
        self._timer.cancel()
        self._listener.close()

    def _receive(self, peer: Peer, message: _Incoming) -> None:
        match message:
            case Route():
                placement = self._router.place(message, self._now_s)
                self._listener.send(peer, placement)
                log.debug("%d tokens: %s", message.tokens, placement, extra={"request_id": message.request_id})
            case CacheEvents() | Load():
                if (resync := self._router.update(message, self._now_s)) is not None:
                    self._listener.send(peer, resync)
            case Claim():
                self._listener.send(peer, self._ledger.decide(peer, message, time.monotonic()))
            case QuotaUse():
                self._ledger.record(peer, message, time.monotonic())
            case Hello():
                self._router.register(message, self._now_s)
                self._publish_changes()
            case Subscribe():
                self._subscribers[peer] = self._now_s + SILENCE_S
                self._listener.send(peer, self._fleet())
            case AdapterList():
                self._adapters = message
            case AskAdapters(known):
                if self._adapters is not None and self._adapters.revision != known:
                    self._listener.send(peer, self._adapters)
            case Directive() | FrontendStatus() | ReloadRequest():
                for recipient in self._relay.recipients(peer, message, self._now_s):
                    self._listener.send(recipient, message)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        self._now_s += TICK_S
        self._subscribers = {peer: ends_s for peer, ends_s in self._subscribers.items() if self._now_s < ends_s}
        self._ledger.expire(time.monotonic())
        for worker in self._router.expire(self._now_s):
            if worker.state != "draining":  # a drained worker exits without a last message
                self._deaths[worker.model] += 1
                log.warning("Worker %s has been silent for %g s, and gets no more requests", worker.id, SILENCE_S)
        self._publish_changes()

    def _publish_changes(self) -> None:
        if self._published_version != self._router.fleet_version:
            self._published_version = self._router.fleet_version
            fleet = self._fleet()
            for peer in self._subscribers:
                self._listener.send(peer, fleet)

    def _fleet(self) -> Fleet:
        return Fleet(os.getpid(), self._router.members(), dict(self._deaths))


async def serve(
    listening: socket.socket, disaggregate: Disaggregate = "auto", *, metrics_address: tuple[str, int] | None = None
) -> None:
    """Runs a router until cancelled. Raises `SetupError` if it cannot serve the workers' series at that address."""
    with (
        contextlib.closing(RouterServer(listening, disaggregate)) as server,
        exporting(metrics_address, server.fleet) if metrics_address else contextlib.nullcontext(),
    ):
        await asyncio.Event().wait()
