"""What `tokenyard bench` does: a comparison on fixed workloads or a load test, and then its reports."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import typer
from msgspec.structs import replace

from ..deploy.console.api_endpoint import ApiEndpoint
from ..protocol.errors import SetupError
from . import report
from .client import ClientSettings
from .comparison import compare
from .endpoints import pair_with_keys
from .files import check_distinct, check_writable, write_file
from .interruption import StopSignals, tolerating_closed_output
from .loadtest import terminal
from .loadtest.run import load_test
from .options import BenchOptions
from .output import as_json
from .pages.comparison import comparison_page
from .pages.load_test import load_test_page
from .workloads import DEFAULT_WORKLOADS, WORKLOADS


class _Results(NamedTuple):
    """The results of a comparison or a load test, with a way to write each form of output."""

    for_json: object
    print_tables: Callable[[], None]
    page: Callable[[], str]
    warnings: list[str]
    succeeded: bool  # it ran to its end, and no request failed


@tolerating_closed_output()
def run(options: BenchOptions) -> None:
    """Checks the options, measures, saves and prints. Exits with 1 if a request failed or the run was interrupted."""
    if not options.urls:
        raise SetupError("Name a server, such as http://127.0.0.1:8000.")
    endpoints = pair_with_keys(options.urls, options.api_key)
    if len({each.url for each in endpoints}) < len(endpoints):
        raise SetupError("A server is named twice, so its cache would answer its second turn. Use --runs to repeat.")
    for path in filter(None, (options.result_filename, options.report)):
        check_writable(path)
    check_distinct({"--trace": options.trace, "--result-filename": options.result_filename, "--report": options.report})
    first_seed = random.randrange(10**9) if options.seed is None else options.seed
    seeds = range(first_seed, first_seed + options.runs)
    settings = ClientSettings(options.model, options.temperature, options.top_p, options.timeout_s)
    measure = _load_test if options.load_flags else _compare
    results = None
    try:
        with StopSignals() as signals, measure(options, endpoints, seeds, settings, signals) as results:
            _save(options, results)
    finally:  # if a file could not be written, what is printed is the only copy
        if results:
            _print(options, results)
    if not results.succeeded:
        raise typer.Exit(1)


@contextlib.contextmanager
def _compare(
    options: BenchOptions,
    endpoints: Sequence[ApiEndpoint],
    seeds: Sequence[int],
    settings: ClientSettings,
    signals: StopSignals,
) -> Iterator[_Results]:
    workloads = list(dict.fromkeys(options.workload or DEFAULT_WORKLOADS))
    for name in workloads:
        if name not in WORKLOADS:
            raise SetupError(f"There is no workload named {name!r}. Choose from {', '.join(WORKLOADS)}.")
    comparison = compare(endpoints, workloads, seeds, settings, signals, report.print_progress)
    yield _Results(
        comparison,
        lambda: report.print_tables(comparison),
        lambda: comparison_page(comparison),
        comparison.warnings,
        comparison.whole and not comparison.failed_runs,
    )


@contextlib.contextmanager
def _load_test(
    options: BenchOptions,
    endpoints: Sequence[ApiEndpoint],
    seeds: Sequence[int],
    settings: ClientSettings,
    signals: StopSignals,
) -> Iterator[_Results]:
    with load_test(options, endpoints, seeds, settings, signals) as test:
        brief = replace(test, stages=[replace(each, records=[]) for each in test.stages])
        yield _Results(
            test if options.save_detailed else brief,
            lambda: terminal.print_tables(test),
            lambda: load_test_page(test),
            test.warnings,
            test.succeeded,
        )


def _save(options: BenchOptions, results: _Results) -> None:
    """Writes the JSON and the HTML report. If this run failed or was interrupted, the old files are kept too."""
    if options.result_filename:
        write_file(options.result_filename, as_json(results.for_json) + "\n", keep_old=not results.succeeded)
    if options.report:
        write_file(options.report, results.page(), keep_old=not results.succeeded)


def _print(options: BenchOptions, results: _Results) -> None:
    if options.as_json:
        print(as_json(results.for_json))
    else:
        results.print_tables()
    for warning in results.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
