"""Real components of the previous release and of this one refuse each other, and the logs say why."""

import contextlib

import pytest

from tests.e2e.fleet import START_TIMEOUT_S, TOKENYARD, running
from tests.e2e.test_components import free_port, get
from tests.waiting import wait_until

SECRET = {"TOKENYARD_SECRET": "s" * 40}
NAMED = "from Tokenyard 0.1, of wire version 1, where this process has 2"
NAMED_BY_THE_PREVIOUS = "of wire version 2, where this process has 1"
NO_SECRET = "Tokenyard 0.1 has no secret on loopback"


@pytest.mark.parametrize("component", ["frontend", "worker"])
@pytest.mark.parametrize(
    ("older", "env", "router_logs", "component_logs"),
    [
        ("component", SECRET, NAMED, NAMED_BY_THE_PREVIOUS),
        ("router", SECRET, NAMED_BY_THE_PREVIOUS, None),
        ("component", {}, NO_SECRET, "refuses this process"),
        ("router", {}, "refused a peer", NO_SECRET),
    ],
    ids=["old component", "old router", "old component with no secret", "old router with no secret"],
)
def test_a_router_and_a_component_of_different_releases(
    previous, smollm2, component, older, env, router_logs, component_logs
):
    def start(part, *words):
        return stack.enter_context(running(*words, program=[previous.program if part == older else TOKENYARD], env=env))

    port, metrics_port = free_port(), free_port()
    flag = "--port=0" if component == "frontend" else "--engine=simulated"
    with contextlib.ExitStack() as stack:
        router = start("router", "router", "--port", port, "--metrics-port", metrics_port)
        other = start("component", component, smollm2, f"--router=127.0.0.1:{port}", flag)
        wait_until(lambda: router_logs in router.log, START_TIMEOUT_S / 5, poll_s=0.2)
        if component_logs:
            wait_until(lambda: component_logs in other.log, poll_s=0.2)
        assert "tokenyard_worker_running{" not in get(f"http://127.0.0.1:{metrics_port}/metrics")
        assert "Traceback" not in router.log + other.log
