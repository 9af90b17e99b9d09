"""The `tokenyard bench` command."""

import random
from typing import Annotated

import typer

from ..protocol.errors import SetupError
from .workloads import DEFAULT_WORKLOADS, WORKLOADS, describe

_WORKLOAD_HELP = "\n\n".join(
    [f"What to run. Repeat it for several; the default is {', '.join(DEFAULT_WORKLOADS)}.", *map(describe, WORKLOADS)]
)


def bench(
    urls: Annotated[list[str], typer.Argument(metavar="URL", help="Several are compared with the last.")],
    workload: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_WORKLOAD_HELP)] = None,
    runs: Annotated[int, typer.Option(min=1, help="Repeat everything this often, and report medians.")] = 1,
    seed: Annotated[int | None, typer.Option(help="The first run's seed; later runs count up. Default: fresh.")] = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that each server lists.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent to every server as a bearer token.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="1 keeps every token.")] = 1.0,
    timeout_s: Annotated[float, typer.Option("--timeout", min=0, help="Seconds a request may make no progress.")] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every run, in place of tables.")] = False,
) -> None:
    """Measure the speed of OpenAI-compatible servers."""
    # Every command imports this module, and only this one needs an HTTP client.
    import asyncio

    from .client import ClientSettings
    from .comparison import compare
    from .report import print_json, print_progress, print_tables

    workloads = list(dict.fromkeys(workload or DEFAULT_WORKLOADS))
    for name in workloads:
        if name not in WORKLOADS:
            raise SetupError(f"There is no workload named {name!r}. Choose from {', '.join(WORKLOADS)}.")
    first_seed = random.randrange(10**9) if seed is None else seed
    seeds = range(first_seed, first_seed + runs)
    settings = ClientSettings(model, api_key, temperature, top_p, timeout_s)

    comparison = asyncio.run(compare(urls, workloads, seeds, settings, print_progress))
    if as_json:
        print_json(comparison)
    else:
        print_tables(comparison)
    if comparison.failed_runs:
        raise typer.Exit(1)
