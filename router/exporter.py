"""Serves the workers' series to Prometheus, from threads, so that no scraper can hold up a placement."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeAlias

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from ..protocol.errors import SetupError
from ..protocol.metrics import worker_series
from ..protocol.routing import SILENCE_S, Fleet

AskFleet: TypeAlias = Callable[[], Coroutine[Any, Any, Fleet]]


class _Workers(Collector):
    """Collects the workers' series on a scraper's thread, by asking the router's event loop for its fleet."""

    def __init__(self, ask_fleet: AskFleet) -> None:
        self._ask_fleet = ask_fleet
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        return worker_series(asyncio.run_coroutine_threadsafe(self._ask_fleet(), self._loop).result(SILENCE_S))


@contextlib.contextmanager
def exporting(address: tuple[str, int], ask_fleet: AskFleet) -> Iterator[None]:
    """Serves metrics at `address` within the block. Each scrape runs `ask_fleet` on the caller's event loop."""
    host, port = address
    registry = CollectorRegistry()
    registry.register(_Workers(ask_fleet))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise SetupError(
            f"Cannot serve metrics on {host}, port {port}: {error.strerror}. Pass another --metrics-port."
        ) from error
    with server:
        try:
            yield
        finally:
            server.shutdown()
