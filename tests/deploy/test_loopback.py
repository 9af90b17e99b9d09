"""Watches every address that the server uses, in a network namespace from which nothing can get out."""

import ipaddress
import os
import re
import signal
import subprocess
import tempfile

import psutil
import pytest

from tests.conftest import SMOLLM2
from tests.e2e.fleet import TOKENYARD, serving
from tests.waiting import wait_until

# The namespace has an outward address too, on loopback's device, for a program that prefers one to find.
NETWORK = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && ip route add default dev lo && exec "$@"'
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", NETWORK, "sh"]
STRACE = [
    "strace",
    "-f",
    "--seccomp-bpf",
    "-qq",
    "-s0",
    "-yy",
    "-e",
    "trace=bind,connect,sendto,sendmsg,sendmmsg",
    "-o",
]
ADDRESS = re.compile(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace"
    tried = subprocess.run(["env", *ISOLATED, *STRACE, path, "true"], capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"needs network namespaces, ip and strace: {tried.stderr.strip()}")
    return path


def addresses_in(trace):
    return {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in ADDRESS.findall(trace.read_text())}


@pytest.mark.slow
@pytest.mark.usefixtures("smollm2")
def test_a_cached_model_is_served_with_no_address_but_loopback(trace):
    with serving(SMOLLM2, "--engine", "simulated", program=[*ISOLATED, *STRACE, trace, TOKENYARD]) as server:
        assert "raylet" in [process.name() for process in server.processes()]
        [launcher] = psutil.Process(server.process.pid).children()
        launcher.send_signal(signal.SIGINT)
        server.process.wait(60)

    addresses = addresses_in(trace)
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    assert "htons(53)" not in trace.read_text(), "a name was looked up"


@pytest.mark.slow
def test_a_head_node_talks_to_no_other_machine(trace, tmp_path):
    command = [TOKENYARD, "node", "--head", "--node-ip-address=192.0.2.1", "--num-cpus=0", "--block"]
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, (tmp_path / "log").open("w") as log:
        env = os.environ | {"TOKENYARD_SECRET": "s" * 32, "RAY_TMPDIR": scratch, "TMPDIR": scratch}
        env["XDG_STATE_HOME"] = scratch
        with subprocess.Popen([*ISOLATED, *STRACE, trace, *command], env=env, stdout=log, stderr=log) as tracer:
            try:
                wait_until(lambda: "block forever" in (tmp_path / "log").read_text(), 120)
                # The dashboard's process, which is the one that would ask, reports once even with usage stats off.
                wait_until(lambda: "htons(1)," in trace.read_text(), 120, poll_s=0.5)
            finally:
                for process in psutil.Process(tracer.pid).children(recursive=True):
                    process.kill()

    # Ray learns its own address from the route to 8.8.8.8. Connecting a UDP socket sends nothing.
    outward = {str(each) for each in addresses_in(trace) if not each.is_loopback} - {"0.0.0.0", "::", "8.8.8.8"}
    assert outward == {"192.0.2.1"}
    assert all(re.search(r"connect\(\d+<UDP", call) for call in trace.read_text().splitlines() if "8.8.8.8" in call)
