"""An ordinary mistake gets one clear line and status 1, from `tokenyard serve` and from each component."""

import os
import re
import socket
import subprocess

import pytest

from tests.deploy.hub_double import running_hub
from tests.e2e.fleet import START_TIMEOUT_S, TOKENYARD, running
from tests.tools import require

slow = pytest.mark.slow

SERVE, FRONTEND = ("serve", "--port", 0), ("frontend", "--port", 0)


def error_of(*words, within=(), **variables):
    """The last line of a command that fails to start, which is all that it says beyond its progress."""
    with running(*words, program=(*within, TOKENYARD), env=variables) as command:
        assert command.process.wait(START_TIMEOUT_S) == 1
        assert command.processes() == []
        [line] = [line for line in command.log.splitlines() if " INFO " not in line]
    assert line.startswith("Error: ")
    return line


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


@pytest.fixture
def empty_cache(tmp_path):
    return {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_TOKEN": "", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.mark.parametrize(
    "words",
    [("serve", "--port"), ("frontend", "--port"), ("router", "--port"), ("router", "--port=0", "--metrics-port")],
)
def test_a_port_in_use(words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = error_of(*words, port)
    assert str(port) in line and "in use" in line and f"another {words[-1]}." in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((*SERVE, "owner/mdoel"), "There is no folder or Hub model named owner/mdoel."),
        ((*SERVE, "owner/gated"), "owner/gated is gated."),
        ((*SERVE, "./no/such/folder"), "is neither a folder nor a Hub name"),
        ((*FRONTEND, "owner/mdoel"), "There is no folder or Hub model named owner/mdoel."),
        (("worker", "owner/gated"), "owner/gated is gated."),
    ],
)
def test_a_model_that_cannot_be_had(words, message, empty_cache):
    with running_hub() as hub:
        assert message in error_of(*words, HF_ENDPOINT=hub.url, **empty_cache)


@pytest.mark.parametrize("words", [SERVE, ("worker",)])
def test_no_network(words, closed_port, empty_cache):
    line = error_of(*words, "owner/model", HF_ENDPOINT=f"http://127.0.0.1:{closed_port}", **empty_cache)
    assert "Cannot download owner/model: " in line and "refused" in line


def test_not_even_loopback(simulated):
    isolated = require("unshare"), "--map-root-user", "--net"
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make network namespaces")
    assert "Bring the loopback interface up" in error_of(*SERVE, *simulated, within=isolated)


@slow
@pytest.mark.parametrize("words", [SERVE, ("worker",)])
def test_a_truncated_weights_file(words, splittable, closed_port):
    weights = splittable / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    line = error_of(*words, splittable, TOKENYARD_ROUTER=f"127.0.0.1:{closed_port}")
    assert f"{weights} cannot be read; it may be an unfinished download" in line


@pytest.mark.parametrize("command", ["serve", "supervisor"])
def test_a_bad_config_key(command, tmp_path):
    (tmp_path / "fleet.toml").write_text("wrokers = 2")
    assert "unknown key 'wrokers'. Did you mean 'workers'?" in error_of(command, "--config", tmp_path / "fleet.toml")


def test_more_workers_than_memory_holds(smollm2):
    assert "100000 worker processes need" in error_of(*SERVE, smollm2, "--workers", 100_000)


def test_no_place_for_temporary_files(simulated, tmp_path):
    missing = str(tmp_path / "missing")
    assert f"Cannot make a folder in {missing}" in error_of(*SERVE, *simulated, RAY_TMPDIR=missing)


def test_a_file_that_every_frontend_refuses(simulated, tmp_path):
    line = error_of(*SERVE, *simulated, "--frontends", 2, "--chat-template", tmp_path / "missing.jinja")
    assert f"Cannot read {tmp_path / 'missing.jinja'}" in line


@slow
def test_a_context_that_every_worker_refuses(simulated):
    assert "--max-model-len is 1000000" in error_of(*SERVE, *simulated, "--workers", 2, "--max-model-len", "1m")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["router", "--host", "0.0.0.0", "--port", "0", "--metrics-port", "0"], "`tokenyard secret`"),
        (["frontend", "--router", "router.invalid:7000"], "`tokenyard secret`"),
        (["supervisor", "--router", "router.invalid:7000"], "`tokenyard secret`"),
        (["node", "--head"], "`tokenyard secret`"),
        (["worker", "--router", "7000"], "HOST:PORT"),
        (["supervisor", "--ray-address", "ray://127.0.0.1:10001"], "HOST:PORT"),
        (["supervisor", "--ray-address", "local"], "HOST:PORT"),
        (["frontend", "--port", "0", "--api-key", ""], "Each --api-key must be"),
    ],
)
def test_a_missing_secret_or_a_malformed_flag(words, message):
    assert message in error_of(*words)


@pytest.mark.parametrize(
    ("words", "name"), [(SERVE, "TOKENYARD_API_KEY"), (FRONTEND, "VLLM_API_KEY"), (SERVE, "TOKENYARD_SECRET")]
)
def test_an_empty_key_or_secret(words, name):
    assert re.match(f"Error: {name} is .*empty", error_of(*words, **{name: ""}))


def test_a_second_key_with_no_flag_is_neither_sent_nor_printed(empty_cache):
    with running_hub() as hub:
        line = error_of(*SERVE, "--api-key", "hush1", "hush2", HF_ENDPOINT=hub.url, **empty_cache)
    assert "Repeat --api-key" in line and "hush" not in line and hub.requests == []


def test_draining_with_no_server(closed_port):
    url = f"http://127.0.0.1:{closed_port}"
    line = error_of("drain", "any", "--url", url)
    assert line == f"Error: No server answers at {url}. Is it running, and is --url right?"
