"""Takes servers through the same workloads in turn, and gathers the results."""

import contextlib
from collections.abc import Callable, Sequence

import msgspec

from .client import Client, ClientSettings, Server, connect
from .closed_loop import measure
from .figures import Figures, medians, ratios
from .stream import RequestError


class Run(msgspec.Struct, frozen=True):
    """One workload on one server, once. It has either figures or the cause of its failure."""

    workload: str
    url: str
    seed: int
    figures: Figures | None = None
    failure: str | None = None


class Result(msgspec.Struct, frozen=True):
    """One workload on one server, over the runs that succeeded."""

    workload: str
    url: str
    median: Figures
    ratio: Figures | None  # to the last server, which has none


class Comparison(msgspec.Struct, frozen=True):
    servers: list[Server]
    results: list[Result]
    runs: list[Run]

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


async def compare(
    urls: Sequence[str],
    workloads: Sequence[str],
    seeds: Sequence[int],
    settings: ClientSettings,
    on_run: Callable[[Run], None],
) -> Comparison:
    runs = []
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(url, settings)) for url in urls]
        for client in clients:
            await client.warm_up()
        for seed in seeds:
            for workload in workloads:
                for client in clients:  # innermost, so that a machine's drift reaches all servers alike
                    runs.append(await _run(client, workload, seed))
                    on_run(runs[-1])
    servers = [client.server for client in clients]
    results = [result for workload in workloads for result in _results(workload, servers, runs)]
    return Comparison(servers, results, runs)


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
