"""A load test's progress and results, as text."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.table import Table

from ..output import number, plain_console, plain_table
from .coordinator import StageState
from .rate_search import SearchResult
from .summary import Distribution, LoadTest, StageResult

LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Gap between tokens",
    "e2el": "Whole request",
}
_LOG_EVERY_S = 5.0
_MOST_CAUSES = 5
_LABEL_WIDTH = 31


class Progress:
    """Prints a line for each stage: redrawn in place on a terminal, and written every few seconds elsewhere."""

    def __init__(self, stages: int | None, console: Console, live: Live) -> None:
        self._stages, self._console, self._live = stages, console, live
        self._current: StageState | None = None
        self._number = self._counted = self._failed = self._tokens = 0
        self._began_s = self._logged_s = 0.0

    def __call__(self, state: StageState) -> None:
        now_s = time.monotonic()
        if state is not self._current:
            self.end_stage()
            self._current, self._number, self._began_s = state, self._number + 1, now_s
            self._counted = self._failed = self._tokens = 0
        for record in state.records[self._counted :]:
            self._failed += record.failure is not None
            self._tokens += record.output_tokens
        self._counted = len(state.records)
        if self._console.is_terminal:
            self._live.update(self._line(state), refresh=True)
        elif now_s - self._logged_s >= _LOG_EVERY_S:
            self._logged_s = now_s
            self._console.print(self._line(state), soft_wrap=True)

    def end_stage(self) -> None:
        if self._current:
            self._console.print(self._line(self._current), soft_wrap=True)

    def _line(self, state: StageState) -> str:
        stage, elapsed_s = state.stage, time.monotonic() - self._began_s
        limit = f" of {stage.duration_s:g}" if stage.duration_s else ""
        total = f"/{self._stages}" if self._stages else ""
        return (
            f"Stage {self._number}{total}, {stage.load}, {stage.url}: {elapsed_s:.0f}{limit} s, "
            f"{self._counted - self._failed:,} completed, {self._failed:,} failed, "
            f"{sum(state.in_flight.values()):,} open, {self._tokens:,} tokens"
        )


@contextlib.contextmanager
def showing_progress(stages: int | None) -> Iterator[Progress]:
    console = plain_console(stderr=True)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        progress = Progress(stages, console, live)
        yield progress
        progress.end_stage()


def figure_rows(test: LoadTest) -> dict[str, Callable[[StageResult], str]]:
    """Each figure's label, with the function that formats it for a stage."""
    rows: dict[str, Callable[[StageResult], str]] = {
        "Completed": lambda stage: number(stage.completed, 0),
        "Failed": lambda stage: number(stage.failed, 0),
        "Requests/s": lambda stage: number(stage.requests_per_s, 2),
        "Output tokens/s": lambda stage: number(stage.output_tokens_per_s, 1),
    }
    if test.targets_ms:
        rows["Goodput, requests/s"] = lambda stage: number(stage.goodput_per_s, 2)
        rows["Within targets"] = lambda stage: percent(stage.good_share)
    return rows | {"Prompt tokens cached": lambda stage: percent(stage.cached_share)}


def describe_targets(test: LoadTest) -> str:
    return ", ".join(f"{LATENCIES[name].lower()} within {ms:,g} ms" for name, ms in test.targets_ms.items())


def describe_search(search: SearchResult) -> str:
    goal = f"{100 * search.min_good_share:g}% of requests met the targets"
    if search.max_rate is None:
        return f"There was no rate at which {goal}."
    limit = "" if search.failing_rate is None else f" At {search.failing_rate:g}/s fewer did."
    return f"The highest rate at which {goal} was {search.max_rate:g}/s.{limit}"


def describe_clients(test: LoadTest) -> str:
    count = "1 client" if len(test.clients) == 1 else f"{len(test.clients)} clients"
    return f"{count} on {', '.join(dict.fromkeys(client.host for client in test.clients))}"


def failure_lines(test: LoadTest) -> Iterator[str]:
    for stage in test.stages:
        causes = list(stage.failures.items())
        yield from (f"At {test.label(stage)}, {count:,} failed: {cause}" for cause, count in causes[:_MOST_CAUSES])
        if others := sum(count for _, count in causes[_MOST_CAUSES:]):
            yield f"At {test.label(stage)}, {others:,} failed of other causes, which the JSON lists"


def percent(share: float | None) -> str:
    """Formats a share as a percentage, rounded down so that 100% means all."""
    return "n/a" if share is None else f"{int(1000 * share + 1e-9) / 10:.1f}%"


def print_tables(test: LoadTest) -> None:
    console = plain_console()
    for server in test.servers:
        console.print(str(server), soft_wrap=True)
    console.print(f"{test.traffic}, from {describe_clients(test)}.", soft_wrap=True)
    if test.targets_ms:
        console.print(f"Targets: {describe_targets(test)}.", soft_wrap=True)
    widest = max(len(part) for stage in test.stages for part in [*test.label(stage).split(", "), "1,000.0"])
    per_table = max(1, (console.width - _LABEL_WIDTH) // (widest + 2))
    for first in range(0, len(test.stages), per_table):
        console.print()
        console.print(_table(test, test.stages[first : first + per_table]))
    if test.failed:
        console.print(f"\nFailed requests: {test.failed:,}", style="bold red")
        for line in failure_lines(test):
            console.print(line, soft_wrap=True)
    if test.search:
        console.print(f"\n{describe_search(test.search)}", style="bold", soft_wrap=True)


def _table(test: LoadTest, stages: list[StageResult]) -> Table:
    table = plain_table()
    table.collapse_padding = table.columns[0].no_wrap = True
    for stage in stages:
        table.add_column(test.label(stage).replace(", ", "\n"), justify="right", overflow="fold")
    for label, write in figure_rows(test).items():
        table.add_row(label, *map(write, stages))
    for name, label in LATENCIES.items():
        distributions: list[Distribution | None] = [getattr(stage, f"{name}_ms") for stage in stages]
        for percentile in ("p50", "p99"):
            table.add_row(
                f"{label} {percentile}, ms", *(number(getattr(each, percentile, None), 1) for each in distributions)
            )
    return table
