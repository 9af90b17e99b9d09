"""Kills, freezes and drains the processes of a running server, at random."""

import contextlib
import time
import urllib.request
from collections import Counter

import psutil

from tests.e2e.fleet import START_TIMEOUT_S
from tests.waiting import wait_until

FREEZE_S = 1, 20  # from too short to notice, to long enough to be replaced


class FaultInjector:
    """Injects faults into workers and the router independently. A worker gets one only once all are ready again."""

    def __init__(self, server, workers):
        self._server = server
        self._workers = workers
        self.injected = Counter()

    def disturb_workers(self, rng, until):
        for fault in _in_turn(["kill", "freeze", "drain"], rng, until):
            victim = rng.choice(self.wait_until_all_ready())
            if fault == "drain":
                urllib.request.urlopen(f"{self._server.url}/fleet/{victim['id']}/drain", data=b"", timeout=60).close()
            else:
                self._inject(victim["pid"], fault, rng)
            self.injected[f"{fault} a worker"] += 1
            if fault != "freeze":
                self.wait_until_all_ready(without=victim["id"])

    def disturb_router(self, rng, until):
        for fault in _in_turn(["kill", "freeze"], rng, until):
            [router] = wait_until(lambda: self._server.children("router"))
            self._inject(router.pid, fault, rng)
            self.injected[f"{fault} the router"] += 1
            until.wait(rng.uniform(5, 15))

    def wait_until_all_ready(self, without=None):
        def all_ready():
            workers = self._server.fleet()["workers"]
            ready = [each for each in workers if each["state"] == "ready" and each["id"] != without]
            return len(ready) == len(workers) == self._workers and ready

        return wait_until(all_ready, START_TIMEOUT_S, poll_s=0.5)

    def _inject(self, pid, fault, rng):
        for process in [each for each in self._server.processes() if each.pid == pid]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if fault == "kill":
                    process.kill()
                else:
                    process.suspend()
                    time.sleep(rng.uniform(*FREEZE_S))
                    process.resume()


def _in_turn(faults, rng, until):
    """Yields the faults in shuffled rounds, with pauses, so that even a short soak has every kind."""
    while True:
        for fault in rng.sample(faults, len(faults)):
            time.sleep(rng.uniform(3, 8))
            yield fault
        if until.is_set():
            return
