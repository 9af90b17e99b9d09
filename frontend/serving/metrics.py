"""A frontend's counts for Prometheus, and `RequestMetrics`, through which each request updates them.

The values lie in a `SharedCounters`, so a scrape of any frontend on a port sums them all. Only the event loop writes
them, so an update is one addition with no lock, which is cheap enough for every token.
"""

import functools
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import get_args

from prometheus_client import Metric

from ...protocol.generation import Delta, FinishReason
from ...protocol.quotas import Limit
from ...protocol.shared_counters import LOST_LINES, RESTARTS, SeriesId, SharedCounters, Values
from ..core.errors import STATUSES, Overloaded, RequestError
from ..core.events import Usage
from ..fleet.jobs import Cause
from ..fleet.quotas import OverLimit
from .series import BOUNDS_S, FAMILIES, HISTOGRAM_VALUES, families_of

_QUEUE_FULL = "queue_full"


class Metrics:
    """A frontend's series. Each starts at 0 with its model or key, and is never removed, so no total falls."""

    def __init__(self, counters: SharedCounters) -> None:
        self._counters = counters
        self.of_model = functools.cache(functools.partial(ModelMetrics, self))
        self.of_key = functools.cache(functools.partial(KeyMetrics, self))
        for status in STATUSES:
            self.values("refusals", str(status))
        for name in RESTARTS, LOST_LINES:
            self.values(name, "frontend")

    def values(self, name: str, *labels: str) -> Values:
        """This frontend's part of a series in `FAMILIES`, to change in place."""
        kind = FAMILIES[name].kind
        series = SeriesId(name, labels, is_gauge=kind == "gauge")
        return self._counters.values(series, HISTOGRAM_VALUES if kind == "histogram" else 1)

    def add_key(self, key: str, models: Iterable[str]) -> None:
        """Starts the series of a key's name, for the models that it may use."""
        for cause in (_QUEUE_FULL, *get_args(Limit)):
            self.values("key_throttled", key, cause)
        for model in models:
            self.of_key(key, model)

    def refused(self, error: RequestError, key: str) -> None:
        self.values("refusals", str(int(error.status)))[0] += 1
        if isinstance(error, Overloaded):
            self.values("key_throttled", key, error.limit if isinstance(error, OverLimit) else _QUEUE_FULL)[0] += 1

    def series(self) -> list[Metric]:
        """The values for a scrape, summed over the processes that share the counters. Any thread may call it."""
        return families_of(self._counters.totals())


class ModelMetrics:
    """One model's series, looked up once."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self.requests = metrics.values("requests", model)
        self.prompt_tokens = metrics.values("prompt_tokens", model)
        self.cached_tokens = metrics.values("cached_tokens", model)
        self.completion_tokens = metrics.values("completion_tokens", model)
        self.finishes = {reason: metrics.values("finishes", model, reason.value) for reason in FinishReason}
        self.resumptions = {cause: metrics.values("resumptions", model, cause) for cause in get_args(Cause)}
        self.open_choices = metrics.values("open_choices", model)
        self.queue_time = metrics.values("queue_time_seconds", model)
        self.first_token = metrics.values("time_to_first_token_seconds", model)
        self.token_gap = metrics.values("token_gap_seconds", model)
        self.duration = metrics.values("request_duration_seconds", model)


class KeyMetrics:
    """The series of one key's use of one model, looked up once."""

    def __init__(self, metrics: Metrics, key: str, model: str) -> None:
        self.requests = metrics.values("key_requests", key, model)
        self.prompt_tokens = metrics.values("key_prompt_tokens", key, model)
        self.cached_tokens = metrics.values("key_cached_tokens", key, model)
        self.completion_tokens = metrics.values("key_completion_tokens", key, model)


def observe(histogram: Values, duration_s: float) -> None:
    """Adds a duration to its bucket and to the sum, which is a histogram's last value."""
    histogram[bisect_left(BOUNDS_S, duration_s)] += 1
    histogram[-1] += duration_s


class RequestMetrics:
    """Records one request's tokens and latencies in the series, and keeps the figures for its log line."""

    def __init__(
        self, metrics: Metrics, key: str, model: str, request_id: str, arrived_s: float, base: str | None = None
    ) -> None:
        """If `model` is an adapter, the key's series are labelled with its name, and all others with its `base`."""
        self.request_id = request_id
        self.model = model
        self.completion_tokens = 0  # so far
        self.queued_s = 0.0
        self.usage: Usage | None = None  # set at the end, if a worker had accepted the request
        self.reasons: Sequence[FinishReason] = ()
        self._series = metrics.of_model(base or model)
        self._key_series = metrics.of_key(key, model)
        self._arrived_s = arrived_s
        self._last_token_s: dict[int, float] = {}  # by choice
        self._open_choices = 0

    def set_open(self, choices: int) -> None:
        """Records how many of the request's choices have yet to end. It must be 0 when the request ends."""
        self._series.open_choices[0] += choices - self._open_choices
        self._open_choices = choices

    def progressed(self, choice: int, delta: Delta) -> float:
        """Records the latency of a choice's next delta. Returns the time since the request arrived."""
        now_s = time.monotonic()
        if delta.position:
            observe(self._series.token_gap, now_s - self._last_token_s[choice])
        else:
            observe(self._series.first_token, now_s - self._arrived_s)
        if delta.prompt is not None:
            observe(self._series.queue_time, delta.prompt.queued_s)
            self.queued_s = max(self.queued_s, delta.prompt.queued_s)
        self._last_token_s[choice] = now_s
        return now_s - self._arrived_s

    def generated(self, tokens: int) -> None:
        """Counts those of a delta's tokens that belong to the answer, which excludes any past a stop string."""
        self.completion_tokens += tokens
        self._series.completion_tokens[0] += tokens
        self._key_series.completion_tokens[0] += tokens

    def resumed(self, cause: Cause) -> None:
        self._series.resumptions[cause][0] += 1

    def ended(self, usage: Usage, reasons: Sequence[FinishReason]) -> None:
        """Records the end of a request that a worker had accepted. `reasons` has one entry for each choice."""
        self.usage, self.reasons = usage, reasons
        for series in self._series, self._key_series:
            series.requests[0] += 1
            series.prompt_tokens[0] += usage.prompt_tokens
            series.cached_tokens[0] += usage.cached_tokens
        observe(self._series.duration, time.monotonic() - self._arrived_s)
        for reason in reasons:
            self._series.finishes[reason][0] += 1
