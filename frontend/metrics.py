"""What this frontend has served, and what the router last said of the workers, for Prometheus."""

import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ..protocol.generation import FinishReason
from ..protocol.routing import Member
from .errors import RequestError
from .events import Usage

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

_OCCUPANCY = {
    "running": "Sequences that a worker is computing.",
    "waiting": "Sequences in a worker's queue.",
    "blocks_total": "KV blocks that a worker has.",
    "blocks_in_use": "KV blocks held by a worker's sequences.",
    "blocks_fetched": "KV blocks that a worker has received from its peers.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.requests = self._counter("requests", "Requests that a worker took on.", "model")
        self.refusals = self._counter("refusals", "Requests answered with an error status.", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens.", "model")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that were not computed again.", "model")
        self.completion_tokens = self._counter("completion_tokens", "Generated tokens.", "model")
        self.finishes = self._counter("finishes", "Choices that have ended.", "model", "reason")
        self.resumptions = self._counter("resumptions", "Choices taken up by a new attempt.", "model", "cause")
        self.first_token = self._histogram("time_to_first_token_seconds", "From a request to a choice's first token.")
        self.token_gap = self._histogram("token_gap_seconds", "Between one token of a choice and the next.")
        self._workers = self._gauge("workers", "Workers that the router knows.", "model", "role", "state")
        self._occupancy = {
            field: self._gauge(f"worker_{field}", meaning, "model", "worker") for field, meaning in _OCCUPANCY.items()
        }

    def refused(self, error: RequestError) -> None:
        self.refusals.labels(int(error.status)).inc()

    def render(self, members: Iterable[Member]) -> bytes:
        for gauge in (self._workers, *self._occupancy.values()):
            gauge.clear()
        for member in members:
            worker = member.worker
            self._workers.labels(worker.model, worker.role, worker.state).inc()
            for field, gauge in self._occupancy.items():
                gauge.labels(worker.model, worker.id).set(getattr(member.occupancy, field))
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tokenyard_{name}", meaning, labels, registry=self._registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"tokenyard_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"tokenyard_{name}", meaning, ["model"], registry=self._registry, buckets=_BUCKETS_S)


class Meter:
    """Measures one request."""

    def __init__(self, metrics: Metrics, model: str, arrived_s: float) -> None:
        self._metrics = metrics
        self._model = model
        self._arrived_s = arrived_s
        self._token_gap = metrics.token_gap.labels(model)
        self._last_token_s: dict[int, float] = {}  # by choice

    def progressed(self, choice: int) -> float:
        """Returns the time since the request arrived."""
        now_s = time.monotonic()
        if choice in self._last_token_s:
            self._token_gap.observe(now_s - self._last_token_s[choice])
        else:
            self._metrics.first_token.labels(self._model).observe(now_s - self._arrived_s)
        self._last_token_s[choice] = now_s
        return now_s - self._arrived_s

    def resumed(self, cause: str) -> None:
        self._metrics.resumptions.labels(self._model, cause).inc()

    def ended(self, usage: Usage, reasons: Iterable[FinishReason]) -> None:
        metrics, model = self._metrics, self._model
        metrics.requests.labels(model).inc()
        metrics.prompt_tokens.labels(model).inc(usage.prompt_tokens)
        metrics.cached_tokens.labels(model).inc(usage.cached_tokens)
        metrics.completion_tokens.labels(model).inc(usage.completion_tokens)
        for reason in reasons:
            metrics.finishes.labels(model, reason.value).inc()
