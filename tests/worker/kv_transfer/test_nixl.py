"""NIXL on host memory. It is started only in a network namespace with no way out, where its sockets are watched."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tools import TOOLS, require, unavailable
from tokenyard.worker.kv_transfer import nixl_agent

CASES = Path(__file__).with_name("nixl_cases.py")
NETWORK = '"$0" link set lo up && "$0" address add 192.0.2.1/32 dev lo && exec "$@"'  # with an outward address too

# What a user might have set for another program. Each would have NIXL or UCX contact or open a port.
FOREIGN_SETTINGS = {
    "NIXL_ETCD_ENDPOINTS": "http://192.0.2.1:2379",
    "NIXL_TELEMETRY_ENABLE": "y",
    "NIXL_TELEMETRY_EXPORTER": "prometheus",
    "UCX_TLS": "all",
}


def test_nixl_carries_blocks_and_opens_no_port(tmp_path):
    if not (TOOLS / "nixl").is_dir():
        unavailable("NIXL is not installed; `make tools` installs it")
    isolated = [require("unshare"), "--map-root-user", "--net", "sh", "-c", NETWORK, require("ip")]
    watched = [require("strace"), "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect", "-o", tmp_path / "trace"]
    if (tried := subprocess.run([*isolated, *watched, "true"], capture_output=True, text=True)).returncode:
        unavailable(f"needs network namespaces and strace: {tried.stderr.strip()}")
    path = os.pathsep.join(filter(None, [str(TOOLS / "nixl"), os.environ.get("PYTHONPATH")]))
    cases = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", CASES]
    environment = os.environ | FOREIGN_SETTINGS | {"PYTHONPATH": path}
    subprocess.run([*isolated, *watched, *cases], cwd=TOOLS.parent, env=environment, check=True, timeout=600)

    calls = re.findall(r"(bind|connect)\(\d+, \{sa_family=AF_INET(.*)", (tmp_path / "trace").read_text())
    assert calls
    assert [address for _, address in calls if '"127.0.0.1"' not in address] == []


@pytest.mark.parametrize(
    ("host", "plain", "devices", "allowed"),
    [
        ("10.0.0.5", True, ["mlx5_0"], True),
        ("10.0.0.5", False, ["mlx5_0"], False),
        ("127.0.0.1", True, ["mlx5_0"], False),
        ("10.0.0.5", True, [], False),
    ],
)
def test_rdma_is_only_for_plain_transfers_beyond_loopback(tmp_path, monkeypatch, host, plain, devices, allowed):
    for device in devices:
        (tmp_path / device).mkdir()
    monkeypatch.setattr(nixl_agent, "_RDMA_DEVICES", tmp_path)
    assert nixl_agent.may_use_rdma(host, plain) is allowed


def test_a_worker_whose_nixl_cannot_start_says_so_and_does_without(tmp_path, monkeypatch, caplog):
    (tmp_path / "nixl.py").write_text("raise ImportError('No NIXL backend found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nixl", raising=False)
    monkeypatch.setattr(os, "environ", {"NIXL_ETCD_ENDPOINTS": "etcd"})
    assert nixl_agent.start_nixl(1 << 20, "127.0.0.1", plain=False) is None
    assert "KV travels over ZeroMQ: ImportError('No NIXL backend found')" in caplog.text
    assert "NIXL_ETCD_ENDPOINTS is ignored" in caplog.text
