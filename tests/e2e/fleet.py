"""Runs the real `tokenyard serve`, for tests that use it as a client or an operator would."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from functools import cached_property
from pathlib import Path

import openai
import psutil

from tests.waiting import wait_until

TOKENYARD = Path(sys.executable).with_name("tokenyard")
START_TIMEOUT_S = 600  # the first start compiles the kernels

_MARK = "TOKENYARD_TEST_RUN"
_READY = re.compile(r"^Serving (.+) at (https?://\S+) ", re.MULTILINE)


class Server:
    def __init__(self, command, log_path, env, cwd):
        self.key = "unused"  # what `open` sends by default
        self._log_path = log_path
        self._mark = uuid.uuid4().hex
        # Ray's workers overwrite their environment in /proc with a title, unless they are told not to.
        env = os.environ | env | {_MARK: self._mark, "SPT_NOENV": "1"}
        with log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=cwd, start_new_session=True)

    @property
    def log(self):
        """All that the server has printed."""
        return self._log_path.read_text(errors="replace")

    def wait_until_ready(self):
        wait_until(lambda: _READY.search(self.log) or self.process.poll() is not None, START_TIMEOUT_S)
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        self.model, self.url = _READY.search(self.log).groups()

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=120)

    def chat(self, tokens, **fields):
        """An answer of exactly this many tokens."""
        messages = [{"role": "user", "content": "Hello"}]
        return self.client.chat.completions.create(
            model=self.model, messages=messages, max_tokens=tokens, extra_body={"ignore_eos": True}, **fields
        )

    def open(self, path, data=None, timeout_s=60, key=None):
        """The response to a GET or, with `data`, a POST. Raises `HTTPError` for an error status."""
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key or self.key}"})
        return urllib.request.urlopen(request, timeout=timeout_s)

    def resumptions(self, cause):
        with self.open("/metrics") as response:
            lines = [line for line in response.read().decode().splitlines() if cause in line]
        return sum(float(line.split()[-1]) for line in lines if line.startswith("tokenyard_resumptions_total{"))

    def fleet(self):
        with self.open("/fleet") as response:
            return json.load(response)

    def workers(self, state="ready"):
        return [worker for worker in self.fleet()["workers"] if worker["state"] == state]

    def busy_worker(self):
        [worker] = wait_until(lambda: [worker for worker in self.workers() if worker["running"]])
        return worker

    def wait_until_idle(self):
        """Waits until no worker has a sequence, or a block in use or pinned."""
        fields = "running", "waiting", "blocks_in_use", "blocks_pinned"
        wait_until(lambda: not any(worker[field] for worker in self.fleet()["workers"] for field in fields))

    @contextlib.contextmanager
    def replacing(self, worker):
        """For a block that ends `worker`, an entry of `workers()`. Afterwards, waits until a new one is ready."""
        before = {each["id"] for each in self.workers()} | {worker["id"]}
        yield

        def replaced():
            ready = {each["id"] for each in self.workers()}
            return ready - before and worker["id"] not in ready

        wait_until(replaced, START_TIMEOUT_S)

    def processes(self):
        """Every live process that came from this server, whoever its parent is now."""
        return [
            process
            for process in psutil.process_iter(["environ", "name", "status"])
            if (process.info["environ"] or {}).get(_MARK) == self._mark and process.info["status"] != "zombie"
        ]

    def children(self, component):
        """The launcher's processes for "router", "frontend" or "supervisor"."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.cmdline()[-1:] == [component]:
                    found.append(child)
        return found

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(60)
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@contextlib.contextmanager
def running(*words, program=(TOKENYARD,), env=None, cwd=None):
    """Runs any `tokenyard` command. None of its processes outlasts the block."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server([*program, *map(str, words)], Path(folder, "log"), env or {}, cwd)
        try:
            yield server
        finally:
            server.stop()
            print(server.log)  # pytest shows it if the test fails


def starting(*flags, **how):
    """`tokenyard serve` with these flags, on a free port. It may not be ready yet."""
    return running("serve", "--port", 0, *flags, **how)


@contextlib.contextmanager
def serving(*flags, **how):
    """`tokenyard serve` with these flags, once all its workers are ready."""
    with starting(*flags, **how) as server:
        server.wait_until_ready()
        yield server
