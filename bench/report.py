"""A comparison's progress and results, as text."""

import sys

from rich.table import Table

from .comparison import Comparison, Result, Run
from .output import number, plain_console, plain_table
from .workloads import WORKLOADS, describe

# A field of `Figures`, with its label and its decimal places.
ROWS = {
    "output_tokens_per_s": ("Output tokens/s", 1),
    "first_token_p50_ms": ("First token p50, ms", 1),
    "first_token_p99_ms": ("First token p99, ms", 1),
    "gap_p50_ms": ("Gap p50, ms", 1),
    "gap_p99_ms": ("Gap p99, ms", 1),
    "cached_tokens": ("Cached tokens", 0),
    "background_requests": ("Background requests", 0),
}


def print_progress(run: Run) -> None:
    print(describe_run(run), file=sys.stderr, flush=True)


def print_tables(comparison: Comparison) -> None:
    console = plain_console()
    for server in comparison.servers:
        console.print(str(server), soft_wrap=True)
    if comparison.run_count > 1:
        console.print(f"Medians of {comparison.run_count} runs.")
    if len(comparison.servers) > 1:
        console.print(f"Ratios are to {comparison.servers[-1].url}.")
    for workload, results in comparison.by_workload().items():
        console.print(f"\n{workload}: {describe(workload)}", style="bold", soft_wrap=True)
        console.print(_table(workload, results))
    if comparison.failed_runs:
        console.print("\nThese runs failed, and are left out above:", style="bold red")
        for run in comparison.failed_runs:
            console.print(describe_run(run), soft_wrap=True)


def describe_run(run: Run) -> str:
    heading = f"seed {run.seed}, {run.workload}, {run.url}"
    if run.figures is None:
        return f"{heading}: failed: {run.failure}"
    speed, cached = number(run.figures.output_tokens_per_s, 1), number(run.figures.cached_tokens, 0)
    return f"{heading}: {speed} output tokens/s, cached tokens {cached}"


def _table(workload: str, results: list[Result]) -> Table:
    table = plain_table()
    for result in results:
        table.add_column(result.url, justify="right", overflow="fold")
    has_background = any(group.is_background for group in WORKLOADS[workload])
    for field, (label, decimals) in ROWS.items():
        if field != "background_requests" or has_background:
            table.add_row(label, *(cell(result, field, decimals) for result in results))
    return table


def cell(result: Result, field: str, decimals: int) -> str:
    value = number(getattr(result.median, field), decimals)
    ratio = getattr(result.ratio, field) if result.ratio else None
    return value if ratio is None else f"{value} ({ratio:.2f}x)"
