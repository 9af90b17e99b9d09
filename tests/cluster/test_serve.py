"""`tokenyard serve --ray-address` on two hosts, with the commands of docs/guides/cluster.md."""

import json
import shutil
import signal
import urllib.request

import openai
import pytest

from tests.adapters import write_adapter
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


def load_adapter(url, name, folder):
    body = json.dumps({"lora_name": name, "lora_path": str(folder)}).encode()
    request = urllib.request.Request(f"{url}/v1/load_lora_adapter", body, {"Authorization": "Bearer admin"})
    urllib.request.urlopen(request, timeout=START_TIMEOUT_S).close()


def test_serve_spreads_its_workers_keeps_them_through_a_rival_and_a_crash_and_removes_them_when_it_stops(
    smollm2, tmp_path
):
    """The same goes for its adapters, of which each host has copies in a cache of its own."""

    def settings(user):
        return SETTINGS | {"XDG_CACHE_HOME": str(tmp_path / user)}

    def copies(user):
        return {path.name for path in (tmp_path / user).glob("tokenyard/adapters/*/[!.]*")}

    large = {"model.layers.0.self_attn.q_proj": (2**18, 2**18)}  # over 8 MiB, so it travels in two pieces
    configured, requested = write_adapter(tmp_path / "first", 1), write_adapter(tmp_path / "second", 2, large)
    with network() as net:
        head, other = net.add_host("head"), net.add_host("other")
        for host, flag in (head, "--head"), (other, f"--address={head.address}:6379"):
            assert host.run(["tokenyard", "node", flag, "--num-cpus=2"], settings(host.name)).finish()[0] == 0
        serve = ["tokenyard", "serve", smollm2, "--host=0.0.0.0", "--workers=2"]
        serve += ["--enable-lora", f"--lora-modules=configured={configured}", "--allow-runtime-lora-updating"]
        server = other.run([*serve, "--ray-address=auto", "--admin-key=admin"], settings("supervisor"))
        wait_until(lambda: "Serving" in server.output or not server.running, START_TIMEOUT_S, poll_s=0.2)
        assert server.running
        assert " at http://0.0.0.0:8000 " in server.output and "anyone who can reach it" in server.output
        rival = head.run([*serve, f"--ray-address={head.address}:6379"], settings("rival"))

        url = f"http://127.0.0.1:{net.forward(other, 8000)}"
        wait_until(lambda: len(ready_workers(url)) == 2, START_TIMEOUT_S, poll_s=0.2)
        workers = ready_workers(url)
        assert set(workers.values()) == {head.address, other.address}

        assert rival.finish()[0] == 1
        assert "already has a supervisor for 'default'" in rival.log
        assert "Traceback" not in rival.log and "already exists" not in rival.log

        load_adapter(url, "requested", requested)
        adapters = copies("supervisor")
        assert len(adapters) == 2 and copies("head") == copies("other") == adapters

        # The next supervisor has only Ray's store and the nodes' copies to go by.
        server.child("supervisor").kill()
        for folder in configured, requested, tmp_path / "supervisor":
            shutil.rmtree(folder)
        wait_until(lambda: all(f"Adopting worker {name}" in server.log for name in workers), START_TIMEOUT_S)
        assert ready_workers(url) == workers
        wait_until(lambda: copies("supervisor") == adapters, START_TIMEOUT_S)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            for model in str(smollm2), "configured", "requested":
                answer = client.completions.create(model=model, prompt="Hello", max_tokens=4)
                assert answer.usage.completion_tokens == 4

        server.send_signal(signal.SIGTERM)
        assert server.finish()[0] == 0
        wait_until(lambda: head.run(["python", "-c", HOLDINGS], SETTINGS).finish() == (0, "[] []\n"), 60)
        assert copies("supervisor") == copies("head") == copies("other") == set()
