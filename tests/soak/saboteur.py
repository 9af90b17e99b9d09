"""Kills, freezes and drains the processes of a running server, at random."""

import contextlib
import time
import urllib.request
from collections import Counter

import psutil

from tests.e2e.fleet import START_TIMEOUT_S
from tests.waiting import wait_until

FREEZE_S = 1, 20  # from too short to notice, to long enough to be replaced


class Saboteur:
    """Workers and the router are struck independently. A worker is struck only once the last blow has been mended."""

    def __init__(self, server, workers):
        self._server = server
        self._workers = workers
        self.blows = Counter()

    def harry_workers(self, rng, until):
        for blow in _in_turn(["kill", "freeze", "drain"], rng, until):
            victim = rng.choice(self.wait_until_whole())
            if blow == "drain":
                urllib.request.urlopen(f"{self._server.url}/fleet/{victim['id']}/drain", data=b"", timeout=60).close()
            else:
                self._strike(victim["pid"], blow, rng)
            self.blows[f"{blow} a worker"] += 1
            if blow != "freeze":
                self.wait_until_whole(without=victim["id"])

    def harry_router(self, rng, until):
        for blow in _in_turn(["kill", "freeze"], rng, until):
            [router] = wait_until(lambda: self._server.children("router"))
            self._strike(router.pid, blow, rng)
            self.blows[f"{blow} the router"] += 1
            until.wait(rng.uniform(5, 15))

    def wait_until_whole(self, without=None):
        def whole():
            workers = self._server.fleet()["workers"]
            well = [each for each in workers if each["state"] == "ready" and each["id"] != without]
            return len(well) == len(workers) == self._workers and well

        return wait_until(whole, START_TIMEOUT_S, poll_s=0.5)

    def _strike(self, pid, blow, rng):
        for process in [each for each in self._server.processes() if each.pid == pid]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if blow == "kill":
                    process.kill()
                else:
                    process.suspend()
                    time.sleep(rng.uniform(*FREEZE_S))
                    process.resume()


def _in_turn(blows, rng, until):
    """Every kind in each round, so that even a short soak has them all."""
    while True:
        for blow in rng.sample(blows, len(blows)):
            time.sleep(rng.uniform(3, 8))
            yield blow
        if until.is_set():
            return
