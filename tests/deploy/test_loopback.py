"""Watches every address that the server uses, in a network namespace from which nothing can get out."""

import ipaddress
import re
import signal
import subprocess

import psutil
import pytest

from tests.conftest import SMOLLM2
from tests.e2e.fleet import TOKENYARD, serving

# The namespace has an outward address too, on loopback's device, for a program that prefers one to find.
NETWORK = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && ip route add default dev lo && exec "$@"'
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", NETWORK, "sh"]
STRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o"]
ADDRESS = re.compile(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


@pytest.mark.slow
@pytest.mark.usefixtures("smollm2")
def test_a_cached_model_is_served_with_no_address_but_loopback(tmp_path):
    trace = tmp_path / "trace"
    tried = subprocess.run(["env", *ISOLATED, *STRACE, trace, "true"], capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"needs network namespaces, ip and strace: {tried.stderr.strip()}")

    with serving(SMOLLM2, "--engine", "simulated", program=[*ISOLATED, *STRACE, trace, TOKENYARD]) as server:
        assert "raylet" in [process.name() for process in server.processes()]
        [launcher] = psutil.Process(server.process.pid).children()
        launcher.send_signal(signal.SIGINT)
        server.process.wait(60)

    calls = trace.read_text()
    addresses = {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in ADDRESS.findall(calls)}
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    assert "htons(53)" not in calls, "a name was looked up"
