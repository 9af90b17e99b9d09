"""Takes the scorecard's measurements: starts the servers of a group of rows, and has them take turns."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import NamedTuple

from ...deploy.planning.download import find_model
from ...protocol.checkpoint import config_path, read_json
from ...protocol.errors import SetupError
from .. import perplexity
from ..client import GREEDY, ClientSettings, connect
from ..closed_loop import measure
from ..endpoints import parse_url
from ..overhead import measure_overhead
from ..serving import Started, serving
from ..stream import RequestError
from .rows import SERVERS, Probe
from .samples import Sample
from .shares import ModelShape, bytes_per_token, flops_per_token, is_bound_by_memory

_SAMPLED = ClientSettings(temperature=0.7, top_p=0.9)


class Peer(NamedTuple):
    """A server that the user has started, for Tokenyard to be compared with."""

    url: str
    pids: Sequence[int] = ()  # whose CPU time counts. With none, it is that of whatever listens at the URL.


class GroupRunner:
    """Measures one group of rows at a time. It starts Tokenyard's servers, and is told where the peers are."""

    def __init__(self, peers: Mapping[str, Peer], simulated: bool) -> None:
        self._peers, self._simulated = peers, simulated
        self._started_before: set[str] = set()

    async def run_group(self, probes: Sequence[Probe], run_count: int, on_sample: Callable[[Sample], None]) -> None:
        """Measures each probe `run_count` times. A failure is reported as a sample, so the other groups go on."""
        runs = random.sample(range(10**9), run_count)  # they are also the seeds, and so are new to any cache
        method = {
            "start": self._starts,
            "perplexity": self._perplexities,
            "token-cpu": self._overheads,
            "request-cpu": self._overheads,
        }.get(probes[0].work, self._rates)
        try:
            async for sample in method(probes, runs):
                on_sample(sample)
        except (SetupError, RequestError) as error:
            for probe in probes:
                on_sample(Sample(probe, runs[0], failure=str(error)))

    async def _rates(self, probes: Sequence[Probe], runs: Sequence[int]) -> AsyncIterator[Sample]:
        async with self._servers(probes) as servers:
            for run in runs:
                for probe in probes:
                    try:
                        yield await self._rate(probe, run, servers[probe.server].url)
                    except (SetupError, RequestError) as error:
                        yield Sample(probe, run, failure=str(error))

    async def _rate(self, probe: Probe, run: int, url: str) -> Sample:
        seed = -run if probe.sampled else run  # or it would find the greedy run's prompts in the same server's cache
        async with connect(parse_url(url), _SAMPLED if probe.sampled else GREEDY) as client:
            await client.warm_up()
            figures = await measure(client, probe.work, seed)
        config = SERVERS[probe.server]
        shape = read_json(config_path(find_model(config.model, None, weights=False)), ModelShape)
        rate, demand_per_s = figures.output_tokens_per_s or 0, None
        if is_bound_by_memory(probe.work):
            demand_per_s = rate * bytes_per_token(shape, config.weight_bytes)
        elif figures.background_requests is None:  # the rate leaves out background load
            demand_per_s = rate * flops_per_token(shape, probe.work)
        return Sample(probe, run, rate, demand_per_s, client.simulated, gap_p99_ms=figures.gap_p99_ms)

    async def _overheads(self, probes: Sequence[Probe], runs: Sequence[int]) -> AsyncIterator[Sample]:
        async with self._servers(probes) as servers:
            overheads = dict(zip(servers, await measure_overhead(dict(servers.values()), len(runs)), strict=True))
        for probe in probes:
            overhead = overheads[probe.server]
            times_s = overhead.token_s if probe.work == "token-cpu" else overhead.request_s
            for run, time_s in zip(runs, times_s, strict=True):
                yield Sample(probe, run, 1e6 * time_s)

    async def _starts(self, probes: Sequence[Probe], runs: Sequence[int]) -> AsyncIterator[Sample]:
        """Times how long a server takes to start, with its model and kernels cached."""
        [probe] = probes
        if probe.server not in self._started_before:
            async with self._serving(probe.server):
                pass  # to fill the caches
        for run in runs:
            async with self._serving(probe.server) as started:
                yield Sample(probe, run, started.took_s, simulated=self._simulated)

    async def _perplexities(self, probes: Sequence[Probe], runs: Sequence[int]) -> AsyncIterator[Sample]:
        """Measures each server's perplexity, only once, since it is the same every time."""
        async with self._servers(probes) as servers:
            for probe in probes:
                value = await asyncio.to_thread(perplexity.measure, parse_url(servers[probe.server].url))
                yield Sample(probe, runs[0], value, simulated=self._simulated)

    @contextlib.asynccontextmanager
    async def _servers(self, probes: Sequence[Probe]) -> AsyncIterator[dict[str, Peer]]:
        async with contextlib.AsyncExitStack() as stack:
            yield {
                name: self._peers.get(name) or Peer((await stack.enter_async_context(self._serving(name))).url)
                for name in dict.fromkeys(probe.server for probe in probes)
            }

    def _serving(self, name: str) -> contextlib.AbstractAsyncContextManager[Started]:
        self._started_before.add(name)
        config = SERVERS[name]
        return serving([config.model, *(config.flags or ()), *["--engine", "simulated"] * self._simulated])
