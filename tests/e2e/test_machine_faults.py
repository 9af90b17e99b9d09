"""A full or cleaned temporary folder, and a log that nobody reads, stop no request and are named for what they are."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.e2e.fleet import START_TIMEOUT_S, TOKENYARD, serving, starting
from tests.frontend.site import Client
from tests.tools import require
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as path:  # a short path, for Ray's sockets
        yield path


def on_small_disk(folder, size):
    """The arguments that give a server a temporary folder of its own, of this size."""
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    program = require("unshare"), "--user", "--map-root-user", "--mount", "sh", "-c", script, folder, TOKENYARD
    return {"program": program, "env": {"RAY_TMPDIR": folder, "TMPDIR": folder}}


def test_a_start_in_a_full_temporary_folder_says_so(simulated, folder):
    with starting(*simulated, **on_small_disk(folder, "4k")) as server:
        assert server.process.wait(START_TIMEOUT_S) == 1
        assert f"The temporary folder {folder} is full" in server.log and "Traceback" not in server.log


def test_a_server_outlasts_a_temporary_folder_that_fills_up_and_is_then_cleaned(simulated, folder):
    with serving(*simulated, "--frontends", 2, **on_small_disk(folder, "64m")) as server:
        inside, client = Path(f"/proc/{server.process.pid}/root{folder}"), Client(int(server.url.rpartition(":")[2]))
        with pytest.raises(OSError, match="No space"):
            (inside / "filler").write_bytes(bytes(64 << 20))
        wait_until(lambda: f"The temporary folder {folder} is full" in server.log)
        server.chat(3)
        for frontend in server.children("frontend"):
            frontend.kill()
        wait_until(lambda: server.log.count("Starting another") == 2)
        server.chat(4)
        assert client.metric('restarts_total{process="frontend"}') == 2

        (inside / "filler").unlink()
        for each in inside.iterdir():
            shutil.rmtree(each)
        wait_until(lambda: "have been removed" in server.log)
        server.chat(5)
        with server.replacing(worker := server.workers()[0]):
            os.kill(worker["pid"], signal.SIGKILL)
        server.chat(6)
        assert (client.metric("completion_tokens_total"), client.metric("worker_deaths_total")) == (18, 1)


def test_a_log_that_is_not_read_stops_no_request_restart_or_exit(simulated):
    command = [TOKENYARD, "serve", *simulated, "--port=0", "--log-level=debug"]
    with contextlib.ExitStack() as stack:
        unread, log = os.pipe()
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True))
        for cleanup in server.kill, lambda: os.close(unread), lambda: os.close(log):
            stack.callback(cleanup)
        announced = next(filter(None, map(re.compile(r"Serving .* at http://\S+:(\d+)").match, server.stdout)))
        client = Client(int(announced[1]))
        body = {"prompt": "x", "max_tokens": 1}
        assert {client.post("/v1/completions", body).status for _ in range(100)} == {200}
        router = client.get("/fleet").json["router"]["pid"]
        os.kill(router, signal.SIGKILL)
        wait_until(lambda: client.get("/fleet").json["router"]["pid"] != router)
        server.terminate()
        assert server.wait(60) == 0
