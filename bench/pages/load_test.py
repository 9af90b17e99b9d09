"""A load test's report: how the figures change with the load, and then each stage over time."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..loadtest import terminal
from ..loadtest.records import Record
from ..loadtest.summary import LoadTest, StageResult
from ..output import number
from .charts import Chart, Series, categories, duration, durations, heights, linear
from .rendering import render

_MOST_DOTS = 1500  # in one series, so that a page stays small however long the test
_MOST_BINS = 60
_PERCENTILES = "p50", "p99"

_Figure = Callable[[StageResult], float | None]


class Card(NamedTuple):
    """One headline figure at the top of the page."""

    label: str
    value: str
    note: str
    is_bad: bool = False


def load_test_page(test: LoadTest) -> str:
    featured = max(test.stages, key=lambda stage: (stage.goodput_per_s or 0, stage.output_tokens_per_s))
    return render(
        "load_test.html",
        test=test,
        words=terminal,
        featured=featured,
        cards=_cards(test, featured),
        sweep=_sweep_charts(test) if len({stage.load for stage in test.stages}) > 1 else [],
        percentiles=_PERCENTILES,
        latency=_latency_cell,
        stages=[(stage, _stage_charts(stage, test)) for stage in test.stages],
    )


def _cards(test: LoadTest, featured: StageResult) -> list[Card]:
    where = f"at {test.label(featured)}"
    fastest = max(test.stages, key=lambda stage: stage.output_tokens_per_s)
    cards = [
        Card("Completed", f"{test.completed:,}", f"{test.failed:,} failed", is_bad=test.failed > 0),
        Card("Output tokens/s", number(fastest.output_tokens_per_s, 0), f"at {test.label(fastest)}"),
    ]
    if search := test.search:
        note = terminal.describe_search(search)
        cards.append(Card("Highest rate, requests/s", number(search.max_rate, 2), note, is_bad=not search.max_rate))
    if test.targets_ms:
        share = terminal.percent(featured.good_share)
        cards.append(Card("Goodput, requests/s", number(featured.goodput_per_s, 2), f"{share} of requests, {where}"))
    for label, distribution in {
        "First token, p99": featured.ttft_ms,
        "Per output token, p99": featured.tpot_ms,
    }.items():
        if distribution:
            cards.append(Card(label, duration(distribution.p99), f"median {duration(distribution.p50)}, {where}"))
    return cards


def _sweep_charts(test: LoadTest) -> list[Chart]:
    loads = list(dict.fromkeys(stage.load for stage in test.stages))
    if test.search:  # which does not try its rates in order
        loads.sort(key=lambda load: load.request_rate or 0)
    x = categories("Load", [str(load) for load in loads])

    def lines(figures: dict[str, _Figure]) -> list[Series]:
        """A line for each server and figure: a colour for each server, and dashes for a second figure."""
        series = []
        for colour, server in enumerate(test.servers):
            by_load = [[each for each in test.stages if (each.url, each.load) == (server.url, load)] for load in loads]
            for order, (name, figure) in enumerate(figures.items()):
                series.append(Series(name, _medians(by_load, figure), colour % 6, "dashed" if order else "line"))
        return series

    def rate(title: str, figures: dict[str, _Figure]) -> Chart:
        series = lines(figures)
        return Chart(title, x, linear("", heights(series)), series, marked=True)

    def latency(name: str) -> Chart:
        series, target = (
            lines({percentile: _percentile(name, percentile) for percentile in _PERCENTILES}),
            test.targets_ms.get(name),
        )
        return Chart(terminal.LATENCIES[name], x, durations("", heights(series, target)), series, target, marked=True)

    requests: dict[str, _Figure] = {"completed": lambda stage: stage.requests_per_s}
    if test.targets_ms:
        requests["within targets"] = lambda stage: stage.goodput_per_s
    return [
        rate("Requests a second", requests),
        rate("Output tokens a second", {"completed": lambda stage: stage.output_tokens_per_s}),
        *map(latency, terminal.LATENCIES),
    ]


def _percentile(latency: str, percentile: str) -> _Figure:
    return lambda stage: getattr(getattr(stage, f"{latency}_ms"), percentile, None)


def _latency_cell(stage: StageResult, latency: str) -> str:
    return " / ".join(number(_percentile(latency, percentile)(stage), 1) for percentile in _PERCENTILES)


def _medians(by_load: Sequence[Sequence[StageResult]], figure: _Figure) -> list[tuple[float, float]]:
    """A line's points: for each load's index, the median of a figure over that load's runs."""
    known = [[value for value in map(figure, runs) if value is not None] for runs in by_load]
    return [(index, statistics.median(values)) for index, values in enumerate(known) if values]


def _stage_charts(stage: StageResult, test: LoadTest) -> list[Chart]:
    if not stage.records:
        return []
    completed = [record for record in stage.records if record.failure is None]
    failed = [record for record in stage.records if record.failure is not None]
    clock = linear("Seconds into the stage", [stage.duration_s])
    edges_s = np.linspace(0, stage.duration_s, min(_MOST_BINS, math.ceil(len(stage.records) / 4) + 4) + 1)

    def over_time(title: str, series: Series) -> Chart:
        return Chart(title, clock, linear("", heights([series])), [series])

    def each_request(name: str, time_s: Callable[[Record], float | None], *more: Series) -> Chart:
        series, target = [Series("completed", _dots(completed, time_s), 0, "dots"), *more], test.targets_ms.get(name)
        title = f"{terminal.LATENCIES[name]}, by when it was due"
        return Chart(title, clock, durations("", heights(series, target)), series, target)

    failures = [Series("failed, after", _dots(failed, lambda record: record.e2el_s), "bad", "dots")] if failed else []
    return [
        over_time("Output tokens a second", Series("completed", _token_rates(completed, edges_s), 0, "area")),
        over_time(
            "Requests due and not yet ended", Series("open", _open_counts(stage.records, edges_s[-1]), 0, "area")
        ),
        each_request("ttft", lambda record: record.ttft_s, *failures),
        each_request("tpot", lambda record: record.tpot_s),
    ]


def _dots(records: Sequence[Record], time_s: Callable[[Record], float | None]) -> list[tuple[float, float]]:
    """A scatter plot's points, as (due time, milliseconds). Very many are thinned evenly, but the slowest is kept."""
    dots = [(record.due_s, 1000 * taken_s) for record in records if (taken_s := time_s(record)) is not None]
    return sorted({*dots[:: math.ceil(len(dots) / _MOST_DOTS)], max(dots, key=lambda dot: dot[1])}) if dots else []


def _token_rates(records: Sequence[Record], edges_s: np.ndarray) -> list[tuple[float, float]]:
    """Output tokens a second in each bin. An answer's tokens are divided evenly among its events."""
    tokens = np.zeros(len(edges_s) - 1)
    for record in records:
        events_s = record.arrivals_s or [record.ended_s]
        tokens += np.histogram(events_s, edges_s)[0] * record.output_tokens / len(events_s)
    return list(zip((edges_s[1:] + edges_s[:-1]) / 2, tokens / np.diff(edges_s), strict=True))


def _open_counts(records: Sequence[Record], end_s: float) -> list[tuple[float, float]]:
    """How many requests were due and not yet ended, at evenly spaced times."""
    times_s = np.linspace(0, end_s, 4 * _MOST_BINS)
    due = np.searchsorted(np.sort([record.due_s for record in records]), times_s, "right")
    ended = np.searchsorted(np.sort([record.ended_s for record in records]), times_s, "right")
    return list(zip(times_s, due - ended, strict=True))
