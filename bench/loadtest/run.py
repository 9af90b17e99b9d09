"""Runs a load test from start to end."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Sequence

import uvloop

from ...deploy.cluster.joining import using_ray
from ..client import ClientSettings
from ..options import BenchOptions
from .conductor import Conductor, Member
from .planning import parse_targets, plan_stages
from .records import Host
from .sender import Sender
from .summary import LoadTest, summarize
from .terminal import showing_progress


def load_test(options: BenchOptions, urls: Sequence[str], seeds: Sequence[int], settings: ClientSettings) -> LoadTest:
    """Ctrl-C ends it early, with the results so far."""
    targets_ms, stages = parse_targets(options.targets), plan_stages(options, urls, seeds)
    with showing_progress(len(stages)) as progress, _clients(options, settings) as clients:
        conductor = Conductor(clients, progress)
        try:
            uvloop.run(conductor.run(stages))
        except KeyboardInterrupt:
            if not conductor.outcomes:
                raise
    return summarize(conductor.outcomes, conductor.servers, conductor.hosts, targets_ms)


@contextlib.contextmanager
def _clients(options: BenchOptions, settings: ClientSettings) -> Iterator[Sequence[tuple[Host, Member]]]:
    count = options.clients or 1
    if count == 1 and options.ray_address is None:
        yield [(Host(socket.gethostname(), os.getpid()), Sender(0, 1, settings))]
        return
    with contextlib.redirect_stdout(sys.stderr), using_ray(options.ray_address):  # Ray's remarks would spoil the JSON
        from .actors import actors

        with actors(count, options.client_host or (), settings) as clients:
            yield clients
