"""Real workers on threads, behind the real router and frontend."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.frontend.site import MODEL, running_site
from tests.waiting import wait_until
from tokenyard.frontend.inputs.model import load_model
from tokenyard.protocol import generation
from tokenyard.worker.server import server, service
from tokenyard.worker.settings import EngineSettings, WorkerSettings
from tokenyard.worker.startup import startup
from tokenyard.worker.worker import Worker

PROMPT = list(range(3, 43))
TOKENS = 24


class Crash(Exception):
    pass


class Fleet:
    """Each worker is on a thread, and stops after a few tokens of a stream until the test lets it go on."""

    def __init__(self, site, folder, threads):
        self.site, self.folder = site, folder
        self.workers, self.runs, self.doomed = {}, {}, set()
        self.go = threading.Event()
        self._threads = threads

    def add(self, name):
        def start_engine(*arguments):
            engine = startup.start_engine(*arguments)
            step, deltas = engine.step, []

            def held_step(**hooks):
                if len(deltas) >= 5:
                    wait_until(lambda: self.go.is_set() or name in self.doomed, timeout_s=120)
                if name in self.doomed:
                    raise Crash
                deltas.extend((made := step(**hooks)) or ())
                return made

            engine.step = held_step
            return engine

        engine = EngineSettings(str(self.folder), colocated_workers=2, speculate=0)
        self.workers[name] = Worker(WorkerSettings(name, MODEL, self.site.router.address, engine))
        self.runs[name] = self._threads.submit(self.workers[name].run, start_engine)
        return self.wait_for(name, "ready")["identity"]

    def status(self, name):
        return next((each for each in self.site.get("/fleet").json["workers"] if each["id"] == name), {})

    def wait_for(self, name, state):
        wait_until(lambda: self.status(name).get("state") == state, timeout_s=300)
        return self.status(name)

    def drain(self, name):
        self.workers[name].drain()
        self.wait_for(name, "draining")

    def kill(self, name):
        self.doomed.add(name)
        assert isinstance(self.runs[name].exception(30), Crash)

    def stream(self, prompt=PROMPT):
        """Starts a streamed completion, and returns its chunks once the first has come."""
        chunks = self.site.complete(prompt, stream=True, max_tokens=TOKENS, temperature=0, ignore_eos=True)
        return itertools.chain([next(chunks)], chunks)


@contextlib.contextmanager
def running_fleet(folder, monkeypatch):
    monkeypatch.setattr(server, "HEARTBEAT_S", 0.1)
    monkeypatch.setattr(service, "LINGER_S", 0)
    monkeypatch.setattr(generation, "STUCK_S", 1000)  # a worker is held for as long as the next takes to load
    with running_site(load_model(MODEL, folder)) as site, ThreadPoolExecutor(4) as threads:
        fleet = Fleet(site, folder, threads)
        try:
            yield fleet
        finally:
            fleet.go.set()
            for name, worker in fleet.workers.items():
                if not fleet.runs[name].done():
                    worker.drain()
