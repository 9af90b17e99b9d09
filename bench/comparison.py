"""Runs the same workloads on several servers in turn, and gathers the results."""

import contextlib
import itertools
from collections.abc import Callable, Sequence

import msgspec

from ..deploy.console.api_endpoint import ApiEndpoint
from .client import Client, ClientSettings, Server, connect
from .closed_loop import measure
from .figures import Figures, medians, ratios
from .interruption import StopSignals
from .stream import RequestError


class Run(msgspec.Struct, frozen=True):
    """One run of one workload on one server. It has either figures or the cause of its failure."""

    workload: str
    url: str
    seed: int
    figures: Figures | None = None
    failure: str | None = None


class Result(msgspec.Struct, frozen=True):
    """The medians of one workload on one server, over the runs that succeeded."""

    workload: str
    url: str
    median: Figures
    ratio: Figures | None  # to the last server's medians; None for that server


class Comparison(msgspec.Struct, frozen=True):
    """All the results of `tokenyard bench` on fixed workloads, as written to the JSON."""

    servers: list[Server]
    results: list[Result]
    runs: list[Run]
    whole: bool  # false if it was interrupted
    warnings: list[str]

    @property
    def run_count(self) -> int:
        """How often each workload was run on each server."""
        return len({run.seed for run in self.runs})

    @property
    def failed_runs(self) -> list[Run]:
        return [run for run in self.runs if run.failure is not None]

    def by_workload(self) -> dict[str, list[Result]]:
        workloads = dict.fromkeys(result.workload for result in self.results)
        return {name: [result for result in self.results if result.workload == name] for name in workloads}


def compare(
    endpoints: Sequence[ApiEndpoint],
    workloads: Sequence[str],
    seeds: Sequence[int],
    settings: ClientSettings,
    signals: StopSignals,
    on_run: Callable[[Run], None],
) -> Comparison:
    """Runs every workload on every server, once for each seed. A signal ends it early, with the runs so far."""
    clients: list[Client] = []
    runs: list[Run] = []

    async def take_turns() -> None:
        async with contextlib.AsyncExitStack() as stack:
            clients.extend([await stack.enter_async_context(connect(each, settings)) for each in endpoints])
            for client in clients:
                await client.warm_up()
            # The servers are innermost, so that a machine's drift reaches all of them alike.
            for seed, workload, client in itertools.product(seeds, workloads, clients):
                runs.append(await _run(client, workload, seed))
                on_run(runs[-1])

    try:
        signals.run(take_turns())
    except KeyboardInterrupt:
        if not runs:
            raise
    servers = [client.server for client in clients]
    results = [each for name in dict.fromkeys(run.workload for run in runs) for each in _results(name, servers, runs)]
    planned = len(seeds) * len(workloads) * len(servers)
    whole = len(runs) == planned
    warning = f"The comparison was interrupted. The figures are of the first {len(runs)} of its {planned} runs."
    return Comparison(servers, results, runs, whole, [] if whole else [warning])


async def _run(client: Client, workload: str, seed: int) -> Run:
    try:
        return Run(workload, client.url, seed, figures=await measure(client, workload, seed))
    except RequestError as error:
        return Run(workload, client.url, seed, failure=str(error))


def _results(workload: str, servers: Sequence[Server], runs: Sequence[Run]) -> list[Result]:
    def median_at(url: str) -> Figures:
        return medians([run.figures for run in runs if run.figures and (run.workload, run.url) == (workload, url)])

    *others, last = (server.url for server in servers)
    baseline = median_at(last)
    compared = [Result(workload, url, median_at(url), ratios(median_at(url), baseline)) for url in others]
    return [*compared, Result(workload, last, baseline, ratio=None)]
