"""Plots each policy's distributions of time to first token and time per token, as SVG."""

from collections.abc import Mapping

import numpy as np

from ..pages.charts import Chart, Series, durations, linear
from ..pages.rendering import render
from .figures import Results

_PERCENTILES = np.linspace(0.1, 99.9, 200)


def draw(caption: str, results: Results) -> str:
    """The text of an SVG file with the two charts side by side, and a line for each policy in each."""
    ttfts_s = {policy: [each.ttft_s for each in served] for policy, served in results.items()}
    tpots_s = {policy: [each.tpot_s for each in served if each.tpot_s] for policy, served in results.items()}
    latencies_s = {"time to first token": ttfts_s, "time per output token": tpots_s}
    # A trace whose answers are all one token long has no time per output token.
    charts = [_distributions(name, times_s) for name, times_s in latencies_s.items() if all(times_s.values())]
    return render("svg_file.html", caption=caption, charts=charts)


def _distributions(latency: str, times_s: Mapping[str, list[float]]) -> Chart:
    """A chart of each policy's cumulative distribution of one latency."""
    series = [
        Series(policy, list(zip(1000 * np.percentile(times, _PERCENTILES), _PERCENTILES, strict=True)), colour)
        for colour, (policy, times) in enumerate(times_s.items())
    ]
    title = f"Share of requests with a {latency} under"
    x = durations(title, [time_ms for each in series for time_ms, _ in each.points])
    return Chart(title, x, linear("", [100], "%"), series)
