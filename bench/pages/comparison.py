"""A comparison's report: for each workload and figure, a bar for each server."""

from typing import NamedTuple

from ..comparison import Comparison, Result
from ..report import ROWS, cell, describe_run
from ..workloads import describe
from .rendering import render


class Bar(NamedTuple):
    share: float  # of the longest beside it
    text: str


def comparison_page(comparison: Comparison) -> str:
    return render(
        "comparison.html",
        servers=comparison.servers,
        run_count=comparison.run_count,
        warnings=comparison.warnings,
        failures=[describe_run(run) for run in comparison.failed_runs],
        sections=[(name, describe(name), _figures(results)) for name, results in comparison.by_workload().items()],
    )


def _figures(results: list[Result]) -> dict[str, list[Bar]]:
    """The bars of each figure, by its label. Figures that no server has are left out."""
    figures = {}
    for field, (label, decimals) in ROWS.items():
        values = [getattr(result.median, field) or 0 for result in results]
        if longest := max(values):
            bars = zip(values, results, strict=True)
            figures[label] = [Bar(value / longest, cell(result, field, decimals)) for value, result in bars]
    return figures
