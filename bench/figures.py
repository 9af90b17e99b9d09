"""Computes a report's figures from the timestamps of finished requests."""

import itertools
import statistics
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np


class Timeline(msgspec.Struct, frozen=True):
    """One finished request. The times are the client's, and the counts are the server's."""

    sent_s: float
    arrivals_s: list[float]  # of the events that had text, which may be fewer than the tokens
    ended_s: float
    output_tokens: int
    cached_tokens: int | None
    prompt_tokens: int | None = None
    text: str = ""

    @property
    def first_token_s(self) -> float:
        """The time to the first text. For an answer with no text, such as half a character, the time to its end."""
        return (self.arrivals_s[0] if self.arrivals_s else self.ended_s) - self.sent_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals_s)]


class Figures(msgspec.Struct, frozen=True):
    """What a run measured, or the medians or ratios of such figures. None means that there was nothing to measure."""

    output_tokens_per_s: float | None
    first_token_p50_ms: float | None
    first_token_p99_ms: float | None
    gap_p50_ms: float | None
    gap_p99_ms: float | None
    cached_tokens: float | None
    background_requests: float | None


def summarize(timelines: Sequence[Timeline], background_requests: int | None = None) -> Figures:
    elapsed_s = max(timeline.ended_s for timeline in timelines) - min(timeline.sent_s for timeline in timelines)
    first_tokens_ms = [1000 * timeline.first_token_s for timeline in timelines]
    gaps_ms = [1000 * gap_s for timeline in timelines for gap_s in timeline.gaps_s]
    cached = [timeline.cached_tokens for timeline in timelines if timeline.cached_tokens is not None]
    return Figures(
        output_tokens_per_s=sum(timeline.output_tokens for timeline in timelines) / elapsed_s,
        first_token_p50_ms=percentile(first_tokens_ms, 50),
        first_token_p99_ms=percentile(first_tokens_ms, 99),
        gap_p50_ms=percentile(gaps_ms, 50),
        gap_p99_ms=percentile(gaps_ms, 99),
        cached_tokens=sum(cached) if cached else None,
        background_requests=background_requests,
    )


def percentile(values: Sequence[float], percent: float) -> float | None:
    """A percentile, interpolated between the two nearest values, or None if there are no values."""
    return float(np.percentile(values, percent)) if values else None


def medians(runs: Sequence[Figures]) -> Figures:
    """The median of each figure, over the runs that have it."""
    return Figures(*(_median(getattr(run, name) for run in runs) for name in Figures.__struct_fields__))


def ratios(figures: Figures, baseline: Figures) -> Figures:
    pairs = zip(msgspec.structs.astuple(figures), msgspec.structs.astuple(baseline), strict=True)
    return Figures(*(value / base if value is not None and base else None for value, base in pairs))


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
