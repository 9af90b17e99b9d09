"""The stages of a soak: learning the twins, running clients while faults are injected, and coming to rest."""

import asyncio
import random
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import NamedTuple

import psutil
import uvloop

from tests.soak.counters import Counters
from tests.soak.deployment import LIMITED, UNLIMITED
from tests.soak.fault_injector import FaultInjector
from tests.soak.footprint import footprints, has_leaked
from tests.soak.mix import contrasting_requests, long_requests, short_requests
from tests.soak.reloader import Reloader
from tests.soak.traffic import Traffic
from tokenyard.protocol.heap import RELEASE_AFTER_IDLE_S

SCRAPE_S, PROGRESS_S = 2, 30


class Load(NamedTuple):
    settings: dict  # of the engine and its cache
    clients: int
    twins_at_once: int
    short_requests: int  # beside 66 long ones
    requests_per_s: float = 0  # at the least, in a soak of full length

    @property
    def limited_clients(self):
        """The clients of the tenant that has a limit. It may keep half of them busy."""
        return max(self.clients // 25, 4)


class Soak:
    """Drives a server that is ready, and has had no request."""

    def __init__(self, server, deployment, load, seed):
        self._server, self._load, self._rng = server, load, random.Random(seed)
        self._began_s = self._printed_s = time.monotonic()
        self.reloader = reloader = Reloader(server, deployment)
        requests = contrasting_requests() + long_requests(self._rng) + short_requests(load.short_requests, self._rng)
        self.traffic = Traffic(server.url, reloader.keys, requests)
        self.injector = FaultInjector(server, reloader)
        self.counters = Counters(server)

    def learn_twins(self):
        self.at_rest()
        self._send(lambda: self.traffic.learn_twins(self._load.twins_at_once))

    def run_clients(self, meanwhile, interrupt=lambda: None):
        """Runs the clients for as long as `meanwhile` runs, on a thread. After Ctrl-C, `interrupt` should end it."""
        load, over = self._load, asyncio.Event()
        tenants = [LIMITED if n < load.limited_clients else UNLIMITED[n % 2] for n in range(load.clients)]

        async def run():
            clients = asyncio.gather(*(self.traffic.client(tenant, self._new_rng(), over) for tenant in tenants))
            try:
                await asyncio.to_thread(meanwhile)
            finally:
                interrupt()
                over.set()
                await clients

        self._send(run)

    def disturb(self, pace, seconds=0, requests=0):
        """Runs the clients under faults. Those repeat, if they do, until the whole soak has had so much of both."""
        jobs = self.injector.disturb_workers, self.injector.disturb_router, self.injector.disturb_config
        rngs = [self._new_rng() for _ in jobs]

        def watch(running):
            while (state := wait(running, SCRAPE_S, FIRST_EXCEPTION)).not_done and not any(
                job.exception() for job in state.done
            ):
                self.counters.scrape()
                ended = _total(self.traffic.succeeded) + _total(self.traffic.faults)
                if pace.repeats and ended >= requests and time.monotonic() >= self._began_s + seconds:
                    pace.over.set()
                if time.monotonic() >= self._printed_s + PROGRESS_S:
                    self.print_progress()

        def inject():
            with ThreadPoolExecutor(len(jobs)) as threads:
                running = [threads.submit(job, rng, pace) for job, rng in zip(jobs, rngs, strict=True)]
                try:
                    watch(running)
                finally:
                    pace.over.set()
            for job in running:
                job.result()

        self.run_clients(inject, pace.over.set)

    def print_progress(self):
        self._printed_s = time.monotonic()
        took_s, right = self._printed_s - self._began_s, _total(self.traffic.succeeded)
        pids = {"frontend": self._server.children("frontend")[0].pid, "spared worker": self.injector.spared["pid"]}
        mib = {kind: psutil.Process(pid).memory_info().rss >> 20 for kind, pid in pids.items()}
        answers = f"{right:,} right answers ({right / took_s:.0f} a second), failed: {dict(self.traffic.faults) or 0}"
        print(f"{took_s:.0f} s: {answers}, faults injected: {_total(self.injector.injected)}, MiB: {mib}", flush=True)

    def use_whole_limit(self):
        """Raises `OverLimit` if a request that has ended still counts against its tenant."""
        requests = contrasting_requests()[:1] * (self._load.limited_clients // 2)
        self.at_rest()
        self._send(lambda: asyncio.gather(*(self.traffic.ask(request, LIMITED, "last") for request in requests)))

    def at_rest(self):
        """Waits until every worker is ready, and has no sequence and no block in use or pinned."""
        self.injector.wait_until_all_ready()
        self._server.wait_until_idle()

    def resting_footprints(self):
        """The footprints once the workers have returned their freed memory, in which a leak could otherwise hide."""
        self.at_rest()
        time.sleep(RELEASE_AFTER_IDLE_S + 1)
        return footprints(self._server, self.injector.spared["pid"])

    def leaks_since(self, before, first_use_mib):
        """The kinds of process whose footprints have not returned to those `before`. It prints them all."""
        for _ in range(5):  # connections take a moment to close
            after = self.resting_footprints()
            leaks = [kind for kind in after if has_leaked(before[kind], after[kind], first_use_mib.get(kind, 0))]
            if not leaks:
                break
        print(*(f"{kind}: {before[kind]} -> {after[kind]}" for kind in before), sep="\n")
        return leaks

    def _new_rng(self):
        return random.Random(self._rng.random())

    def _send(self, work):
        async def run():
            async with self.traffic:
                await work()

        uvloop.run(run())


def _total(counter):
    return sum(dict(counter).values())  # of a copy, since another thread may be adding to it
