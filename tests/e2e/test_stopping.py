"""What each signal to `tokenyard serve` does, and that it leaves nothing behind."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from tests.e2e.fleet import START_TIMEOUT_S, serving, starting
from tests.waiting import wait_until

slow = pytest.mark.slow


def assert_nothing_is_left(server):
    server.process.wait(60)
    wait_until(lambda: not server.processes())
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, *(pytest.param(each, marks=slow) for each in (signal.SIGINT, signal.SIGTERM))]
)
def test_a_signal_leaves_no_process_and_no_file(simulated, number):
    with serving(*simulated) as server:
        scratch = Path(server.children("supervisor")[0].cwd())
        assert server.workers()[0]["pid"] in [process.pid for process in server.processes()]
        os.killpg(server.process.pid, number)  # as a terminal does
        assert_nothing_is_left(server)
        assert server.process.returncode == (-number if number == signal.SIGKILL else 0)
        assert not scratch.exists()


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_ray_starts_leaves_no_process(simulated, number):
    with starting(*simulated) as server:
        wait_until(lambda: "gcs_server" in [process.info["name"] for process in server.processes()], START_TIMEOUT_S)
        server.process.send_signal(number)
        assert_nothing_is_left(server)


@slow
def test_sigkill_in_the_middle_of_a_stop_leaves_no_process_and_no_file(simulated):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent, serving(*simulated, env={"RAY_TMPDIR": parent}) as server:
        [supervisor] = server.children("supervisor")
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: supervisor not in server.children("supervisor"), poll_s=0.001)
        server.process.kill()
        assert_nothing_is_left(server)
        assert list(Path(parent).iterdir()) == []


@slow
def test_sigterm_finishes_the_open_streams(simulated):
    with serving(*simulated) as server:
        stream = server.chat(500, stream=True, stream_options={"include_usage": True})
        next(stream)
        server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 500
        assert_nothing_is_left(server)


@slow
def test_ctrl_c_with_open_streams_warns_of_nothing(simulated):
    with serving(*simulated, "--workers", 2, "--frontends", 2) as server:
        streams = [server.chat(8000, stream=True) for _ in range(8)]
        for stream in streams:
            next(stream)
        server.process.send_signal(signal.SIGINT)
        assert_nothing_is_left(server)
        assert "WARNING" not in server.log
