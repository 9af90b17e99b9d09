"""`tokenyard serve --ray-address` on two hosts, with the commands of docs/cluster.md."""

import json
import signal
import urllib.request

import openai
import pytest

from tests.cluster.hosts import network
from tests.e2e.fleet import START_TIMEOUT_S
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

SETTINGS = {"TOKENYARD_SECRET": "s" * 40, "TOKENYARD_ENGINE": "simulated"}
HOLDINGS = """
from tokenyard.deploy.cluster.joining import using_ray
with using_ray("auto"):
    import ray
    groups = ray.util.placement_group_table().values()
    print([each["name"] for each in groups if each["state"] != "REMOVED"], ray.util.list_named_actors())
"""


def ready_workers(url):
    with urllib.request.urlopen(f"{url}/fleet", timeout=60) as response:
        return {each["id"]: each["host"] for each in json.load(response)["workers"] if each["state"] == "ready"}


def test_serve_spreads_its_workers_keeps_them_through_a_rival_and_a_crash_and_removes_them_when_it_stops(smollm2):
    with network() as net:
        head, other = net.add_host("head"), net.add_host("other")
        for host, flag in (head, "--head"), (other, f"--address={head.address}:6379"):
            assert host.run(["tokenyard", "node", flag, "--num-cpus=2"], SETTINGS).finish()[0] == 0
        serve = ["tokenyard", "serve", smollm2, "--host=0.0.0.0", "--workers=2"]
        server = other.run([*serve, "--ray-address=auto"], SETTINGS)
        wait_until(lambda: "Serving" in server.output or not server.running, START_TIMEOUT_S, poll_s=0.2)
        assert server.running
        assert " at http://0.0.0.0:8000 " in server.output and "anyone who can reach it" in server.output
        rival = head.run([*serve, f"--ray-address={head.address}:6379"], SETTINGS)

        url = f"http://127.0.0.1:{net.forward(other, 8000)}"
        wait_until(lambda: len(ready_workers(url)) == 2, START_TIMEOUT_S, poll_s=0.2)
        workers = ready_workers(url)
        assert set(workers.values()) == {head.address, other.address}

        assert rival.finish()[0] == 1
        assert "already has a supervisor for 'default'" in rival.log
        assert "Traceback" not in rival.log and "already exists" not in rival.log

        server.child("supervisor").kill()
        wait_until(lambda: all(f"Adopting worker {name}" in server.log for name in workers), START_TIMEOUT_S)
        assert ready_workers(url) == workers
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            answer = client.completions.create(model=str(smollm2), prompt="Hello", max_tokens=4)
        assert answer.usage.completion_tokens == 4

        server.send_signal(signal.SIGTERM)
        assert server.finish()[0] == 0
        wait_until(lambda: head.run(["python", "-c", HOLDINGS], SETTINGS).finish() == (0, "[] []\n"), 60)
