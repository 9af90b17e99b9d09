"""Computes a policy's figures from the timings of the requests that it served."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeAlias

from msgspec import Struct

from ..figures import percentile


class Served(Struct, frozen=True):
    """The tokens and timings of one finished request."""

    prompt_tokens: int
    cached_tokens: int  # fetched ones included
    ttft_s: float
    tpot_s: float | None  # the mean gap between its tokens; None with fewer than two


Results: TypeAlias = Mapping[str, Sequence[Served]]
"""The finished requests of each replay, by the name of its policy."""


class Figures(Struct, frozen=True):
    """One policy's results: its cache hit rate, time to first token and time per output token."""

    hit_rate: float
    ttft_mean_s: float
    ttft_p99_s: float | None
    tpot_mean_s: float | None


def summarize(served: Sequence[Served]) -> Figures:
    ttfts_s = [each.ttft_s for each in served]
    tpots_s = [each.tpot_s for each in served if each.tpot_s is not None]
    return Figures(
        hit_rate=sum(each.cached_tokens for each in served) / sum(each.prompt_tokens for each in served),
        ttft_mean_s=fmean(ttfts_s),
        ttft_p99_s=percentile(ttfts_s, 99),
        tpot_mean_s=fmean(tpots_s) if tpots_s else None,
    )
