"""A mixed load while faults are injected. `make soak` runs it at full length; by default it is one round of faults."""

import asyncio
import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import aiohttp
import pytest

from tests.e2e.fleet import serving
from tests.soak.fault_injector import FaultInjector
from tests.soak.traffic import Traffic, seeded_requests
from tests.waiting import wait_until
from tokenyard.protocol.descriptors import allow_all_descriptors

pytestmark = pytest.mark.slow

SECONDS = float(os.environ.get("SOAK_SECONDS", 0))
SEED = int(os.environ.get("SOAK_SEED", 0))
WORKERS = 3
WARM_UP_S = 15
KV_MIB = 128
SLACK_MIB = 24  # an allocator keeps some of what a burst needed


class Load(NamedTuple):
    flags: tuple
    clients: int
    distinct_requests: int
    longest: int
    requests_per_s: float = 0  # at the least, in a soak of full length


LOADS = {
    "real": Load(("--device", "cpu", "--kv-cache-memory-bytes", KV_MIB * 2**20), 10, 20, 60),
    "simulated": Load(("--engine", "simulated", "--simulated-step-ms", 150, "--max-num-seqs", 1024), 1000, 400, 60, 84),
}


def footprint(server):
    """The MiB and the open descriptors of each kind of process, at the largest."""
    processes = {process.pid: process for process in server.processes()}
    kinds = {kind: server.children(kind) for kind in ("frontend", "router", "supervisor")}
    kinds |= {"launcher": [processes[server.process.pid]]}
    kinds |= {"worker": [process for process in processes.values() if process.name().startswith("ray::Rank")]}
    return {
        kind: (len(group), max(each.memory_info().rss for each in group) >> 20, max(each.num_fds() for each in group))
        for kind, group in kinds.items()
    }


async def drive(server, load, meanwhile):
    """Runs the clients for as long as `meanwhile` runs, on a thread."""
    rng, over = random.Random(SEED), asyncio.Event()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        traffic = Traffic(session, server.url, seeded_requests(load.distinct_requests, load.longest, rng))
        await traffic.learn_answers()
        clients = asyncio.gather(*(traffic.client(random.Random(rng.random()), over) for _ in range(load.clients)))
        try:
            await asyncio.to_thread(meanwhile)
        finally:
            over.set()
            await clients
    return traffic


@pytest.mark.parametrize("name", LOADS)
def test_no_request_fails_or_differs_and_nothing_leaks(smollm2, name):
    load = LOADS[name]
    allow_all_descriptors()
    with serving(smollm2, "--workers", WORKERS, "--log-level", "warning", *load.flags) as server:
        injector = FaultInjector(server, WORKERS)

        def disturb():
            until = threading.Event()
            threading.Timer(SECONDS, until.set).start()
            with ThreadPoolExecutor(2) as threads:
                jobs = injector.disturb_workers, injector.disturb_router
                for done in [threads.submit(job, random.Random(SEED + n), until) for n, job in enumerate(jobs)]:
                    done.result()

        def at_rest():
            injector.wait_until_all_ready()
            server.wait_until_idle()
            return footprint(server)

        warming = asyncio.run(drive(server, load, lambda: time.sleep(WARM_UP_S)))
        before, began_s = at_rest(), time.monotonic()
        traffic = asyncio.run(drive(server, load, disturb))
        took_s = time.monotonic() - began_s

        def leaks():
            after = at_rest()
            return {
                kind: (before[kind], after[kind])
                for kind, (count, mib, descriptors) in before.items()
                if after[kind][0] != count
                or after[kind][1] > mib + SLACK_MIB + KV_MIB * (kind == "worker" and name == "real")
                or after[kind][2] > descriptors
            }

        with contextlib.suppress(AssertionError):  # connections take a moment to close; the assertion is below
            wait_until(lambda: not leaks(), poll_s=1)
        print(f"\n{name}: {traffic.succeeded.total()} requests in {took_s:.0f} s, up to {traffic.most_open} at once")
        print(dict(traffic.succeeded), dict(injector.injected), sep="\n")
        print("(processes, MiB, descriptors) before and after:", before, footprint(server), sep="\n")
        assert not warming.faults + traffic.faults
        assert len(traffic.succeeded) == 4 and len(injector.injected) == 5
        assert traffic.most_open == load.clients
        assert traffic.succeeded.total() >= load.requests_per_s * SECONDS
        assert not leaks()
        assert "Traceback" not in server.log
