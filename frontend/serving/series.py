"""The table of the series that a frontend exports, and their conversion for a scrape."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Literal, NamedTuple

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

from ...protocol.shared_counters import LOST_LINES, RESTARTS, SeriesId

# fmt: off
BOUNDS_S = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75,
            1.0, 1.5, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
# fmt: on

HISTOGRAM_VALUES = len(BOUNDS_S) + 2
"""A histogram is stored as the count of each bucket by itself, the last of which has no bound, and then the sum."""

_UPPER_BOUNDS = [floatToGoString(bound) for bound in (*BOUNDS_S, "inf")]  # type: ignore[no-untyped-call]


class Family(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    meaning: str
    labels: tuple[str, ...] = ("model",)


FAMILIES = {
    "requests": Family("counter", "Requests that a worker took on, counted when they end."),
    "refusals": Family("counter", "Requests answered with an error status.", ("status",)),
    "prompt_tokens": Family("counter", "Prompt tokens, counted when their request ends."),
    "cached_tokens": Family("counter", "Prompt tokens that were cache hits, or were fetched from a peer."),
    "completion_tokens": Family("counter", "Generated tokens, counted as they come."),
    "finishes": Family("counter", "Choices that have ended.", ("model", "reason")),
    "resumptions": Family("counter", "Choices handed to a worker again.", ("model", "cause")),
    "open_choices": Family("gauge", "Choices that have not ended, whether or not a worker holds them yet."),
    "queue_time_seconds": Family("histogram", "From a choice's arrival at a worker to its first step there."),
    "time_to_first_token_seconds": Family("histogram", "From a request's arrival to each choice's first token."),
    "token_gap_seconds": Family("histogram", "From one delivery of a choice's tokens to the next."),
    "request_duration_seconds": Family("histogram", "From a request's arrival to its end."),
    "key_requests": Family("counter", "A key's requests that a worker took on.", ("key", "model")),
    "key_prompt_tokens": Family("counter", "A key's prompt tokens.", ("key", "model")),
    "key_cached_tokens": Family("counter", "A key's prompt tokens that were not computed again.", ("key", "model")),
    "key_completion_tokens": Family("counter", "A key's generated tokens.", ("key", "model")),
    "key_throttled": Family("counter", "A key's requests that were answered with a 429.", ("key", "cause")),
    RESTARTS: Family("counter", "Times that this command has started a process again.", ("process",)),
    LOST_LINES: Family("counter", "Log lines that were dropped, because nothing read them in time.", ("process",)),
}
"""Every series, by its name without the prefix `tokenyard_` and without a counter's suffix `_total`."""


def families_of(totals: Mapping[SeriesId, list[float]]) -> list[Metric]:
    """Converts the totals of a `SharedCounters` to Prometheus' families."""
    metrics = {name: Metric(f"tokenyard_{name}", each.meaning, each.kind) for name, each in FAMILIES.items()}
    for series, values in totals.items():
        family, metric = FAMILIES[series.name], metrics[series.name]
        labels = dict(zip(family.labels, series.labels, strict=True))
        if family.kind == "histogram":
            counts = list(accumulate(values[:-1]))
            for bound, count in zip(_UPPER_BOUNDS, counts, strict=True):
                metric.add_sample(f"{metric.name}_bucket", labels | {"le": bound}, count)
            metric.add_sample(f"{metric.name}_count", labels, counts[-1])
            metric.add_sample(f"{metric.name}_sum", labels, values[-1])
        else:
            metric.add_sample(metric.name + ("_total" if family.kind == "counter" else ""), labels, values[0])
    return list(metrics.values())
