"""A comparison's report: for each workload and figure, a bar for each server."""

from typing import NamedTuple

from ..comparison import Comparison, Result
from ..report import ROWS, cell, describe_run
from ..workloads import WORKLOADS
from .rendering import render


class Bar(NamedTuple):
    share: float  # of the longest beside it
    text: str


def comparison_page(comparison: Comparison) -> str:
    sections = []
    for workload in dict.fromkeys(result.workload for result in comparison.results):
        results = [result for result in comparison.results if result.workload == workload]
        sections.append((workload, "; ".join(map(str, WORKLOADS[workload])), _figures(results)))
    return render(
        "comparison.html",
        servers=comparison.servers,
        run_count=len({run.seed for run in comparison.runs}),
        failures=[describe_run(run) for run in comparison.failed_runs],
        sections=sections,
    )


def _figures(results: list[Result]) -> dict[str, list[Bar]]:
    """By label, less those that no server has."""
    figures = {}
    for field, (label, decimals) in ROWS.items():
        values = [getattr(result.median, field) or 0 for result in results]
        if longest := max(values):
            bars = zip(values, results, strict=True)
            figures[label] = [Bar(value / longest, cell(result, field, decimals)) for value, result in bars]
    return figures
