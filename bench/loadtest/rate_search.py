"""Searches for the highest request rate at which a server meets latency targets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

RESOLUTION = 1.05
"""The search ends once a rate that misses is at most this many times a rate that passes."""

MIN_REQUESTS = 5
"""A rate that would send fewer than this in a stage is too low to judge, so the search stops above it."""


class Trial(NamedTuple):
    """One stage of a search."""

    rate: float
    good_share: float  # of its requests, those that met every target


class SearchResult(Struct, frozen=True):
    """The two rates between which the server's limit lies."""

    min_good_share: float
    max_rate: float | None  # the highest that passed; None if none did
    failing_rate: float | None  # the lowest that missed; None if the search was cut short before one did


class RateSearch(Struct, frozen=True):
    """Doubles or halves the rate until one passes and one misses, and then bisects between the two."""

    first_rate: float
    min_good_share: float
    duration_s: float  # of each stage

    def result(self, trials: Sequence[Trial]) -> SearchResult:
        passed = [each.rate for each in trials if each.good_share >= self.min_good_share]
        missed = [each.rate for each in trials if each.good_share < self.min_good_share]
        return SearchResult(self.min_good_share, max(passed, default=None), min(missed, default=None))

    def next_rate(self, trials: Sequence[Trial]) -> float | None:
        """The rate to try after these, or None if the search is over."""
        known = self.result(trials)
        low, high = known.max_rate, known.failing_rate
        if high is None:
            return self.first_rate if low is None else 2 * low
        if low is None:
            return high / 2 if high / 2 * self.duration_s >= MIN_REQUESTS else None
        return float(f"{math.sqrt(low * high):.3g}") if high > RESOLUTION * low else None
