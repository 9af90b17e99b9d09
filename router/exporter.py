"""Serves the workers' series to Prometheus, from threads, so that no scraper can hold up a placement."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeAlias

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from ..protocol.errors import SetupError
from ..protocol.metrics import worker_series
from ..protocol.routing import SILENCE_S, Member

Census: TypeAlias = Callable[[], Coroutine[Any, Any, list[Member]]]


class _Workers(Collector):
    def __init__(self, census: Census) -> None:
        self._census = census
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        return worker_series(asyncio.run_coroutine_threadsafe(self._census(), self._loop).result(SILENCE_S))


@contextlib.contextmanager
def exporting(address: tuple[str, int], census: Census) -> Iterator[None]:
    """`census` is run on the calling loop for each scrape."""
    host, port = address
    registry = CollectorRegistry()
    registry.register(_Workers(census))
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
