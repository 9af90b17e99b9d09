"""The failover benchmark signals processes, so it must never take another process for a worker."""

import contextlib
import os
import socket
import subprocess

import pytest

from tests.bench.server_double import silent
from tokenyard.bench import failover
from tokenyard.bench.processes import is_connected, listeners
from tokenyard.protocol.errors import SetupError


def fleet_of(*pids):
    return {"router": {"pid": 1}, "workers": [{"state": "ready", "pid": pid, "blocks_in_use": 100} for pid in pids]}


def measure(server):
    failover.main(port=int(server.url.rpartition(":")[2]), runs=1)


@contextlib.contextmanager
def idle_process(**options):
    with subprocess.Popen(["sleep", "600"], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_process_that_only_shares_a_pid_with_a_worker_elsewhere_is_spared(serve):
    server = serve(silent)
    with idle_process() as bystander:
        server.fleet = fleet_of(bystander.pid, bystander.pid)
        with pytest.raises(SetupError, match="not your processes here"):
            measure(server)
        assert bystander.poll() is None


def test_a_process_at_the_far_end_of_a_listeners_connection_is_recognised():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        frontends = listeners(f"http://127.0.0.1:{listening.getsockname()[1]}")
        assert frontends == [os.getpid()]
        with (
            socket.create_connection(listening.getsockname()) as far_end,
            listening.accept()[0],
            idle_process(stdin=far_end) as worker,
        ):
            assert is_connected(worker.pid, frontends)


@pytest.mark.parametrize(("fleet", "expected_error"), [(None, "not Tokenyard"), (fleet_of(99_999_999), "--workers 2")])
def test_a_server_that_cannot_fail_over_is_sent_nothing(serve, fleet, expected_error):
    server = serve()
    server.fleet = fleet
    with pytest.raises(SetupError, match=expected_error):
        measure(server)
    assert not server.bodies
