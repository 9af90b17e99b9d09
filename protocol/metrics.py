"""The workers' series for Prometheus. A router exports them, or under `tokenyard serve` its frontends do."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from .routing import TIERS, Fleet, State, TierUse

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OCCUPANCY = {  # by the field of `Occupancy`
    "running": (GaugeMetricFamily, "running", "Sequences that a worker is computing."),
    "waiting": (GaugeMetricFamily, "waiting", "Sequences in a worker's queue."),
    "queued_tokens": (GaugeMetricFamily, "queued_tokens", "Prompt tokens that a worker has yet to compute."),
    "blocks_total": (GaugeMetricFamily, "blocks", "KV blocks that a worker has."),
    "blocks_in_use": (GaugeMetricFamily, "blocks_in_use", "KV blocks held by a worker's sequences."),
    "blocks_cached": (GaugeMetricFamily, "blocks_cached", "KV blocks that a worker keeps for reuse."),
    "blocks_fetched": (CounterMetricFamily, "blocks_fetched", "KV blocks that a worker has received from its peers."),
    "preemptions": (CounterMetricFamily, "preemptions", "Sequences that a worker has put back in its queue."),
    "draft_tokens": (CounterMetricFamily, "draft_tokens", "Draft tokens that a worker has verified."),
    "accepted_draft_tokens": (CounterMetricFamily, "accepted_draft_tokens", "Draft tokens that a worker has accepted."),
}

_TIER_USE = {  # by the field of `TierUse`
    "capacity_bytes": (GaugeMetricFamily, "KV that one of a worker's tiers has room for."),
    "used_bytes": (GaugeMetricFamily, "KV that one of a worker's tiers holds."),
    "blocks_loaded": (CounterMetricFamily, "KV blocks that a worker has loaded from one of its tiers."),
}


def worker_series(fleet: Fleet) -> Iterator[Metric]:
    """Yields the counts of workers and of their deaths, and then each worker's load, KV use, tiers and fallbacks."""
    members = fleet.members
    counts = Counter((each.worker.model, each.worker.role, each.worker.state) for each in members)
    workers = GaugeMetricFamily(
        "tokenyard_workers", "Workers that the router knows.", labels=["model", "role", "state"]
    )
    for model, role in sorted({(model, role) for model, role, _ in counts}):
        for state in get_args(State):
            workers.add_metric([model, role, state], counts[model, role, state])
    yield workers
    deaths = CounterMetricFamily("tokenyard_worker_deaths", "Workers that ended without draining.", labels=["model"])
    for model in sorted({*fleet.deaths, *(each.worker.model for each in members)}):
        deaths.add_metric([model], fleet.deaths.get(model, 0))
    yield deaths
    for field, (kind, name, meaning) in _OCCUPANCY.items():
        family = kind(f"tokenyard_worker_{name}", meaning, labels=["model", "role", "worker"])
        for each in members:
            family.add_metric([each.worker.model, each.worker.role, each.worker.id], getattr(each.occupancy, field))
        yield family
    for field, (kind, meaning) in _TIER_USE.items():
        family = kind(f"tokenyard_worker_tier_{field}", meaning, labels=["model", "role", "worker", "tier"])
        for each, tier in product(members, TIERS):
            use = next((use for use in each.occupancy.tiers if use.tier == tier), TierUse(tier))
            family.add_metric([each.worker.model, each.worker.role, each.worker.id, tier], getattr(use, field))
        yield family
    fallbacks = GaugeMetricFamily(
        "tokenyard_worker_fallbacks",
        "Operations that failed a worker's self-check, and so run as plain torch.",
        labels=["model", "role", "worker"],
    )
    for worker in (each.worker for each in members):
        fallbacks.add_metric([worker.model, worker.role, worker.id], len(worker.card.fallbacks) if worker.card else 0)
    yield fallbacks


def exposition(series: Iterable[Metric]) -> bytes:
    """Encodes series in Prometheus' text format."""
    return generate_latest(_Collected(series))


@dataclass
class _Collected:
    """Wraps ready-made series as the collector that `generate_latest` expects."""

    series: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.series
