"""The Prometheus series that a frontend exports, and `RequestMetrics`, through which each request updates them.

Frontends that share a port use prometheus-client's multiprocess mode: each keeps its values in files in one folder, and
a scrape of any of them sums the folder. A dead frontend's counters stay there, so no total ever falls.

The library takes a lock for each update, which is too slow to pay for every token. So tokens and the gaps between them
are buffered, and added in bulk when a request ends, before a scrape, and otherwise within `FLUSH_INTERVAL_S`.
"""

import asyncio
import collections
import contextlib
import functools
import os
import time
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, disable_created_metrics, values
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

from ...protocol.generation import Delta, FinishReason
from ..core.errors import STATUSES, RequestError
from ..core.events import Usage
from ..fleet.jobs import Cause

# fmt: off
BOUNDS_S = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75,
            1.0, 1.5, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
# fmt: on

FLUSH_INTERVAL_S = 0.1
"""The longest that the tokens of an open stream stay hidden from a scrape of another frontend on the same port."""

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_bucket_index = functools.partial(bisect_left, BOUNDS_S)


def use_metrics_folder(folder: Path | None) -> None:
    """Makes this process keep its metrics in `folder` or, given None, in memory. Call it before making a `Metrics`.

    The library chooses between the two when it is imported, from a variable that the user may have set for another
    program. This makes the choice again.
    """
    for spelling in (_FOLDER_VARIABLE, _FOLDER_VARIABLE.lower()):
        os.environ.pop(spelling, None)
    if folder is not None:
        os.environ[_FOLDER_VARIABLE] = str(folder)
    values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]


def _drop_dead_gauges(folder: Path) -> None:
    """Takes the gauges of frontends that have died out of the sum, since their requests died with them."""
    for path in folder.glob("gauge_live*.db"):
        if not psutil.pid_exists(pid := int(path.stem.rpartition("_")[2])):
            with contextlib.suppress(FileNotFoundError):  # another frontend's scrape came first
                mark_process_dead(pid)  # type: ignore[no-untyped-call]


class DurationHistogram(Histogram):
    """A histogram whose buckets are `BOUNDS_S`, and that can record many durations in one call."""

    def observe_all(self, durations_s: Sequence[float]) -> None:
        """Does what `observe` would for each duration, but updates each bucket only once."""
        self._sum.inc(sum(durations_s))
        for index, count in collections.Counter(map(_bucket_index, durations_s)).items():
            self._buckets[index].inc(count)


class Metrics:
    """A frontend's metric families. Every series exists from the start, at 0.

    Each instance has its own registry, so several in one process count apart.
    """

    def __init__(self, models: Sequence[str]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # multiprocess mode has no `_created` series either
        self._registry = CollectorRegistry()
        counter = functools.partial(Counter, labelnames=["model"], namespace="tokenyard", registry=self._registry)
        histogram = functools.partial(
            DurationHistogram, labelnames=["model"], namespace="tokenyard", registry=self._registry, buckets=BOUNDS_S
        )
        self.requests = counter("requests", "Requests that a worker took on.")
        self.refusals = counter("refusals", "Requests answered with an error status.", labelnames=["status"])
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were not computed again.")
        self.completion_tokens = counter("completion_tokens", "Generated tokens.")
        self.finishes = counter("finishes", "Choices that have ended.", labelnames=["model", "reason"])
        self.resumptions = counter("resumptions", "Choices taken up by a new attempt.", labelnames=["model", "cause"])
        self.open_choices = Gauge(
            "tokenyard_open_choices",
            "Choices that have not ended.",
            ["model"],
            registry=self._registry,
            multiprocess_mode="livesum",
        )
        self.queue_time = histogram("queue_time_seconds", "A choice's wait in its worker's queue.")
        self.first_token = histogram("time_to_first_token_seconds", "From a request to a choice's first token.")
        self.token_gap = histogram("token_gap_seconds", "Between deliveries of a choice's tokens.")
        self.duration = histogram("request_duration_seconds", "From a request to its end.")
        for status in STATUSES:
            self.refusals.labels(status)
        self.by_model: dict[str, ModelMetrics] = {}
        self.add_models(models)

    def add_models(self, models: Sequence[str]) -> None:
        """Starts the series of those that have none. A removed model keeps its own, so that no total falls."""
        self.by_model |= {model: ModelMetrics(self, model) for model in models if model not in self.by_model}

    def refused(self, error: RequestError) -> None:
        self.refusals.labels(int(error.status)).inc()

    def series(self) -> list[Metric]:
        """The values for a scrape: this frontend's or, with a metrics folder, the sums over all that have used it."""
        for model_metrics in self.by_model.values():
            model_metrics.flush()
        if folder := os.environ.get(_FOLDER_VARIABLE):
            _drop_dead_gauges(Path(folder))
            return list(MultiProcessCollector(None).collect())  # type: ignore[no-untyped-call]
        return list(self._registry.collect())


class ModelMetrics:
    """One model's series, looked up by their labels once, and its buffer of what is counted for each token."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self.requests = metrics.requests.labels(model)
        self.prompt_tokens = metrics.prompt_tokens.labels(model)
        self.cached_tokens = metrics.cached_tokens.labels(model)
        self.finishes = {reason: metrics.finishes.labels(model, reason.value) for reason in FinishReason}
        self.resumptions = {cause: metrics.resumptions.labels(model, cause) for cause in get_args(Cause)}
        self.open_choices = metrics.open_choices.labels(model)
        self.queue_time = metrics.queue_time.labels(model)
        self.first_token = metrics.first_token.labels(model)
        self.duration = metrics.duration.labels(model)
        self._completion_tokens = metrics.completion_tokens.labels(model)
        self._token_gap = metrics.token_gap.labels(model)
        self.buffered_tokens = 0
        self.buffered_gaps_s: list[float] = []
        self.flush_scheduled = False

    def flush(self) -> None:
        """Adds the buffered tokens and gaps to their series."""
        if self.buffered_tokens:
            self._completion_tokens.inc(self.buffered_tokens)
            self.buffered_tokens = 0
        if self.buffered_gaps_s:
            self._token_gap.observe_all(self.buffered_gaps_s)
            self.buffered_gaps_s.clear()

    def schedule_flush(self) -> None:
        self.flush_scheduled = True
        asyncio.get_running_loop().call_later(FLUSH_INTERVAL_S, self._flush_as_scheduled)

    def _flush_as_scheduled(self) -> None:
        self.flush_scheduled = False
        self.flush()


class RequestMetrics:
    """Records one request's tokens and latencies in its model's series, and keeps the figures for its log line."""

    def __init__(self, metrics: Metrics, model: str, request_id: str, arrived_s: float) -> None:
        self.request_id = request_id
        self._series = metrics.by_model[model]
        self._model = model
        self._arrived_s = arrived_s
        self._last_token_s: dict[int, float] = {}  # by choice
        self._open_choices = 0
        self._queued_s = 0.0
        self._usage: Usage | None = None
        self._reasons: Sequence[FinishReason] = ()

    def set_open(self, choices: int) -> None:
        """Records how many of the request's choices have yet to end. It must be 0 when the request ends."""
        if choices != self._open_choices:
            self._series.open_choices.inc(choices - self._open_choices)
            self._open_choices = choices

    def progressed(self, choice: int, delta: Delta) -> float:
        """Records the latency of a choice's next delta. Returns the time since the request arrived."""
        now_s = time.monotonic()
        if delta.position:
            self._series.buffered_gaps_s.append(now_s - self._last_token_s[choice])
        else:
            self._series.first_token.observe(now_s - self._arrived_s)
        if delta.prompt is not None:
            self._series.queue_time.observe(delta.prompt.queued_s)
            self._queued_s = max(self._queued_s, delta.prompt.queued_s)
        self._last_token_s[choice] = now_s
        return now_s - self._arrived_s

    def generated(self, tokens: int) -> None:
        """Counts those of a delta's tokens that belong to the answer, which excludes any past a stop string."""
        series = self._series
        series.buffered_tokens += tokens
        if not series.flush_scheduled:
            series.schedule_flush()

    def resumed(self, cause: Cause) -> None:
        self._series.resumptions[cause].inc()

    def ended(self, usage: Usage, reasons: Sequence[FinishReason]) -> None:
        """Records the end of a request that a worker had accepted. `reasons` has one entry for each choice."""
        series = self._series
        self._usage, self._reasons = usage, reasons
        series.flush()
        series.requests.inc()
        series.duration.observe(time.monotonic() - self._arrived_s)
        series.prompt_tokens.inc(usage.prompt_tokens)
        if usage.cached_tokens:
            series.cached_tokens.inc(usage.cached_tokens)
        for reason in reasons:
            series.finishes[reason].inc()

    def summary(self) -> str:
        """The request's figures as `name=value` pairs, for its line in the log."""
        if (usage := self._usage) is None:
            return f"model={self._model}"
        reasons = ",".join(sorted({reason.value for reason in self._reasons}))
        return (
            f"model={self._model} finish={reasons} prompt_tokens={usage.prompt_tokens} "
            f"cached_tokens={usage.cached_tokens} completion_tokens={usage.completion_tokens} "
            f"queue_ms={1000 * self._queued_s:.1f} first_token_ms={1000 * usage.prompt_s:.1f}"
        )
