"""Kills, freezes and drains the processes of a running server, and reloads it, at random."""

import contextlib
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil

from tests.e2e.fleet import START_TIMEOUT_S
from tests.soak.deployment import ADAPTERS, HYBRID, WINDOWED, WORKERS_PER_MODEL
from tests.waiting import wait_until

WORKER_FAULTS = "kill a worker", "freeze a worker", "drain a worker", "reload the weights"
ROUTER_FAULTS = "kill the router", "freeze the router"
CONFIG_FAULTS = "reload an adapter", "reload the keys"
FAULTS = *WORKER_FAULTS, *ROUTER_FAULTS, *CONFIG_FAULTS


@dataclass
class Pace:
    pause_s: tuple[float, float]  # the range of the wait before each fault
    freeze_s: tuple[float, float]
    repeats: bool  # whether there is more than one round, in which each fault comes once
    over: threading.Event = field(default_factory=threading.Event)  # once it is set, no further fault begins


class FaultInjector:
    """Disturbs the workers, the router and the config independently. Workers get a fault only once all are ready again.

    One worker is `spared`, since a leak shows only in a process that lasts.
    """

    def __init__(self, server, reloader):
        self._server = server
        self._reloader = reloader
        self.spared = next(each for each in self.wait_until_all_ready() if each["model"] == HYBRID)
        self.injected = Counter()

    def disturb_workers(self, rng, pace):
        for fault in self._in_turn(WORKER_FAULTS, rng, pace):
            if fault == "reload the weights":
                self._replace_weights()
                continue
            victim = rng.choice([each for each in self.wait_until_all_ready() if each["id"] != self.spared["id"]])
            if fault == "drain a worker":
                self._server.open(f"/fleet/{victim['id']}/drain", b"").close()
            else:
                self._signal(victim["pid"], fault, rng.uniform(*pace.freeze_s))
            if fault != "freeze a worker":
                self.wait_until_all_ready(without={victim["id"]})

    def disturb_router(self, rng, pace):
        for fault in self._in_turn(ROUTER_FAULTS, rng, pace):
            [router] = wait_until(lambda: self._server.children("router"))
            self._signal(router.pid, fault, rng.uniform(*pace.freeze_s))
            pace.over.wait(rng.uniform(5, 15))

    def disturb_config(self, rng, pace):
        for fault in self._in_turn(CONFIG_FAULTS, rng, pace):
            (self._reloader.replace_adapter if fault == "reload an adapter" else self._reloader.rotate_keys)()

    def _replace_weights(self):
        """Returns once the last worker with the old weights has gone."""
        old = {each["id"] for each in self.wait_until_all_ready() if each["model"] == WINDOWED}
        self._reloader.replace_weights()
        self.wait_until_all_ready(without=old)

    def wait_until_all_ready(self, without=()):
        def all_ready():
            workers = self._server.fleet()["workers"]
            ready = [each for each in workers if each["state"] == "ready" and each["id"] not in without]
            return len(ready) == len(workers) == WORKERS_PER_MODEL * len(ADAPTERS) and ready

        return wait_until(all_ready, START_TIMEOUT_S, poll_s=0.5)

    def _in_turn(self, faults, rng, pace):
        """Yields the faults in shuffled rounds, with pauses, and counts them."""
        while True:
            for fault in rng.sample(faults, len(faults)):
                if pace.over.wait(rng.uniform(*pace.pause_s)):
                    return
                yield fault
                self.injected[fault] += 1
            if not pace.repeats:
                return

    def _signal(self, pid, fault, freeze_s):
        for process in [each for each in self._server.processes() if each.pid == pid]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if fault.startswith("kill"):
                    process.kill()
                else:
                    process.suspend()
                    time.sleep(freeze_s)
                    process.resume()
