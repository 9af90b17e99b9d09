"""Runs a load test from start to end."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Sequence

import msgspec
import psutil
import uvloop

from ...deploy.cluster.joining import using_ray
from ...deploy.console.api_endpoint import ApiEndpoint
from ..client import ClientSettings
from ..interruption import StopSignals
from ..options import BenchOptions
from .coordinator import Coordinator, LoadClient
from .planning import parse_targets, plan_search, plan_stages
from .records import Host
from .schedules import FixedSchedule, SearchSchedule
from .sender import Sender
from .summary import LoadTest, summarize
from .terminal import showing_progress


@contextlib.contextmanager
def load_test(
    options: BenchOptions,
    endpoints: Sequence[ApiEndpoint],
    seeds: Sequence[int],
    settings: ClientSettings,
    signals: StopSignals,
) -> Iterator[LoadTest]:
    """Runs every stage, and yields the results. A signal ends the test early, with the results so far.

    The clients are ended only after the block, since Ray takes seconds to stop and a SIGTERM is often followed by a
    SIGKILL: save the results within it.
    """
    targets_ms, urls = parse_targets(options.targets), [each.url for each in endpoints]
    schedule = (
        SearchSchedule(*plan_search(options, urls, seeds), targets_ms)
        if options.find_max_rate
        else FixedSchedule(plan_stages(options, urls, seeds))
    )
    with _clients(options, settings) as clients:
        with showing_progress(schedule.num_stages) as progress:
            coordinator = Coordinator(clients, progress)
            try:
                signals.run(coordinator.run(endpoints, schedule), uvloop.run)
            except KeyboardInterrupt:
                if not coordinator.stage_states:
                    raise
        done = coordinator.stage_states
        test = summarize(done, coordinator.servers, coordinator.hosts, targets_ms)
        whole = test.whole and schedule.next_stage(done) is None
        search = schedule.result(done if test.whole else done[:-1]) if isinstance(schedule, SearchSchedule) else None
        yield msgspec.structs.replace(test, whole=whole, search=search)


@contextlib.contextmanager
def _clients(options: BenchOptions, settings: ClientSettings) -> Iterator[Sequence[tuple[Host, LoadClient]]]:
    count = options.clients or 1
    if count == 1 and options.ray_address is None:
        yield [(Host(socket.gethostname(), os.getpid()), Sender(0, 1, settings))]
        return
    # Ray's remarks on stdout would spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr), _ending_children(), using_ray(options.ray_address):
        from .actors import actors

        with actors(count, options.client_host or (), settings) as clients:
            yield clients


@contextlib.contextmanager
def _ending_children() -> Iterator[None]:
    """Kills what the block has started and left running. Ray leaves processes if it is interrupted as it starts."""
    inherited = set(psutil.Process().children())  # such as the `tee` of a shell's `> >(tee log)`
    try:
        yield
    finally:
        for child in set(psutil.Process().children()) - inherited:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*child.children(recursive=True), child]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
