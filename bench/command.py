"""What `tokenyard bench` does: a comparison on fixed workloads or a load test, and then its reports."""

import asyncio
import random
import sys
from collections.abc import Callable, Sequence

import msgspec
import typer

from ..protocol.errors import SetupError
from . import report
from .client import ClientSettings, root_url
from .comparison import compare
from .loadtest import terminal
from .loadtest.run import load_test
from .options import BenchOptions
from .output import as_json, check_writable, write_file
from .pages.comparison import comparison_page
from .pages.load_test import load_test_page
from .workloads import DEFAULT_WORKLOADS, WORKLOADS


def run(options: BenchOptions) -> None:
    urls = [root_url(url) for url in options.urls]
    if not urls:
        raise SetupError("Name a server, such as http://127.0.0.1:8000.")
    if len(set(urls)) < len(urls):
        raise SetupError("A server is named twice, so its cache would answer its second turn. Use --runs to repeat.")
    for path in filter(None, (options.result_filename, options.report)):
        check_writable(path)
    first_seed = random.randrange(10**9) if options.seed is None else options.seed
    seeds = range(first_seed, first_seed + options.runs)
    settings = ClientSettings(options.model, options.api_key, options.temperature, options.top_p, options.timeout_s)
    if not (_load_test if options.load_flags else _compare)(options, urls, seeds, settings):
        raise typer.Exit(1)


def _compare(options: BenchOptions, urls: Sequence[str], seeds: Sequence[int], settings: ClientSettings) -> bool:
    workloads = list(dict.fromkeys(options.workload or DEFAULT_WORKLOADS))
    for name in workloads:
        if name not in WORKLOADS:
            raise SetupError(f"There is no workload named {name!r}. Choose from {', '.join(WORKLOADS)}.")
    comparison = asyncio.run(compare(urls, workloads, seeds, settings, report.print_progress))
    _publish(options, comparison, lambda: report.print_tables(comparison), lambda: comparison_page(comparison))
    return not comparison.failed_runs


def _load_test(options: BenchOptions, urls: Sequence[str], seeds: Sequence[int], settings: ClientSettings) -> bool:
    test = load_test(options, urls, seeds, settings)
    brief = msgspec.structs.replace(test, stages=[msgspec.structs.replace(each, records=[]) for each in test.stages])
    results = test if options.save_detailed else brief
    _publish(options, results, lambda: terminal.print_tables(test), lambda: load_test_page(test))
    for warning in test.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    return test.whole and not test.failed


def _publish(options: BenchOptions, results: object, print_tables: Callable[[], None], page: Callable[[], str]) -> None:
    if options.as_json:
        print(as_json(results))
    else:
        print_tables()
    if options.result_filename:
        write_file(options.result_filename, as_json(results) + "\n")
    if options.report:
        write_file(options.report, page())
