"""Runs one frontend process: loads its tokenizers, connects to the router, and serves HTTP."""

import asyncio
import contextlib
import gc
import socket
import sys
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from ..protocol.descriptors import allow_all_descriptors
from ..protocol.shared_counters import SharedCounters
from .api.reloading import Reload
from .api.service import Service
from .app import create_app
from .asgi.connections import Connection, sweep
from .asgi.tls import Certificates
from .collector import Collector
from .fleet.client import FleetClient
from .revisions import Frontend, Revision
from .settings import KEEP_ALIVE_S, FrontendSettings

ACCEPTS_PER_TURN = 8
"""How many connections the event loop can accept in one iteration.

The loop accepts one for each descriptor, and an iteration under load lasts milliseconds, so one descriptor is too few.
"""

YOUNG_OBJECTS = 20_000
"""Allocations between garbage collections. At Python's default, most objects that one scans are still in use."""

SWITCH_INTERVAL_S = 0.0005
"""How long a thread that works on a large request may keep the GIL from the event loop.

The loop gives up the GIL at every socket call, so at Python's default of 5 ms one token can wait dozens of times that.
"""


class HttpServer(uvicorn.Server):
    """Uvicorn's server, running the application over `Connection`, with its limits and timeouts."""

    def __init__(
        self,
        service: Service,
        collector: Collector | None = None,
        reload: Reload | None = None,
        certificates: Certificates | None = None,
        keep_alive_s: int = KEEP_ALIVE_S,
    ) -> None:
        self._on_exit = contextlib.ExitStack()
        app: ASGIApp = create_app(service, reload)
        if collector:
            from .tracing.middleware import traced  # needs the `otel` extra

            app = self._on_exit.enter_context(traced(app, collector))
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=keep_alive_s,
        )
        config.load()
        config.ssl = certificates.listening if certificates else None
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Serves, and enforces timeouts until the shutdown ends, since a stalled client would hold that up."""
        sweeper = asyncio.create_task(sweep(self.server_state.connections))
        try:
            await super().serve(sockets)
        finally:
            sweeper.cancel()
            self._on_exit.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts a graceful shutdown.

        Uvicorn's own handler would raise the signal again once the streams are over, and so end the process.
        """
        self.should_exit = True


async def serve(
    settings: FrontendSettings,
    listening: socket.socket,
    counters: SharedCounters | None = None,
    reload: Reload | None = None,
    follow: Callable[[Frontend], Coroutine[Any, Any, None]] | None = None,
) -> None:
    """Serves on a bound socket, which other frontends may share. On SIGTERM, finishes its streams and returns.

    Frontends that share a socket share their `counters` too, so that each can report the sum of their metrics.
    `reload` has the fleet reload, and `follow` runs beside the server to apply the fleet's reloads.
    """
    allow_all_descriptors()
    revision = Revision.load(settings, [])
    with contextlib.closing(FleetClient(settings.router_address, revision.tokenizers)) as client:
        await client.fleet()  # requests may be waiting on the socket already, and need to find the workers
        models = (each.model for each in revision.models)
        service = Service(models, client, settings.access, settings.exports_workers, settings.images, counters)
        frontend = Frontend(revision, service)
        del revision  # or its tokenizers would outlast a reload
        server = HttpServer(service, settings.collector, reload, frontend.certificates, settings.keep_alive_s)
        gc.freeze()  # or each full collection would stall the streams to walk through the libraries
        gc.set_threshold(YOUNG_OBJECTS)
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(follow(frontend)) if follow else None
            await server.serve(descriptors_of(listening))
            if following:
                following.cancel()


def descriptors_of(listening: socket.socket) -> list[socket.socket]:
    """The socket and duplicates of it, so that one iteration of the event loop accepts several connections."""
    # `dup` applies this object's mode to every process that shares the socket, and one might block in `accept`.
    listening.setblocking(False)
    return [listening, *(listening.dup() for _ in range(ACCEPTS_PER_TURN - 1))]
