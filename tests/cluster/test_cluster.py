"""A real Ray cluster on several hosts, started with the commands in the Helm chart, serving a real model."""

import contextlib
import functools
import json
import os
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import waiting
from tests.cluster.hosts import network
from tests.conftest import SMOLLM2
from tests.deploy.chart import Release
from tests.e2e.fleet import START_TIMEOUT_S

pytestmark = pytest.mark.slow
wait_until = functools.partial(waiting.wait_until, timeout_s=120, poll_s=0.2)

WORKERS = 3
HEAD_AWAY_S = float(os.environ.get("HEAD_AWAY_S", 75))  # by default, Ray ends a node after 60 s
VALUES = {
    "model": SMOLLM2,
    "device": "cpu",
    "logLevel": "debug",
    "secrets": {"apiKeys": ["client-key"], "adminKeys": ["admin-key"]},
    "router": {"extraArgs": ["--disaggregate=always"]},
    "supervisor": {"flags": {"workers": 2, "prefill-workers": 1, "kv-cache-memory-bytes": 2**29}},
    "node": {"extraArgs": ["--num-cpus=1"]},  # room for one worker each
}
STORY = {"model": SMOLLM2, "prompt": "Once upon a time, " * 12, "seed": 7, "max_tokens": 120}
ENDLESS = {"ignore_eos": True}
DEMANDS = """
from tokenyard.deploy.cluster.joining import using_ray
with using_ray("auto"):
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    demands = get_cluster_status(ray.get_runtime_context().gcs_address).resource_demands.placement_group_demand
    print([bundle.bundle for demand in demands for bundle in demand.bundles_by_count])
"""


class Cluster:
    def __init__(self, net):
        self.network = net
        self.release = Release(VALUES)
        self.nodes = {}  # by address: the host and its `tokenyard node`
        router, self.frontend = map(net.add_host, ("router", "frontend"))
        self.flags = []  # of the supervisor
        self.start_head()
        self.router = self.start("router", router)
        self.http = self.start("frontend", self.frontend)
        self.load_node = net.add_host("load")
        self.start_ray("node", self.load_node, "--num-cpus=0")
        for _ in range(WORKERS):
            self.add_node()
        self.url = f"http://127.0.0.1:{net.forward(self.frontend, 8000)}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="client-key", max_retries=0, timeout=300)

    def start(self, container, host, *more):
        argv, env = self.release.process(container, host.address, self.network.folder)
        return host.run([*argv, *more], env | {"HF_HUB_OFFLINE": "1"})

    def start_head(self):
        self.head = self.network.add_host("head")
        self.head_node = self.start_ray("head", self.head)
        self.supervisor = self.start("supervisor", self.head, *self.flags)

    def start_ray(self, container, host, *more):
        """On busy cores a raylet gives up on its agent after 15 s. The node then starts again, as its pod would."""
        for _ in range(3):
            program = self.start(container, host, *more)
            wait_until(lambda program=program: "Ray runtime started" in program.output or not program.running)
            if "timed out during startup" not in program.log:
                break
        assert program.running, program.log
        return program

    def run_on_head(self, *argv):
        return self.head.run(argv, {"TOKENYARD_SECRET": self.release.secrets["cluster-secret"]})

    def add_node(self):
        host = self.network.add_host(f"node{len(self.nodes)}")
        self.nodes[host.address] = host, self.start_ray("node", host)
        return host

    def workers(self):
        request = urllib.request.Request(f"{self.url}/fleet", headers={"Authorization": "Bearer client-key"})
        with contextlib.suppress(OSError), urllib.request.urlopen(request, timeout=60) as response:
            return {worker["id"]: worker for worker in json.load(response)["workers"]}
        return {}

    def wait_until_whole(self, without=()):
        def whole():
            workers = self.workers()
            ready = {name for name, worker in workers.items() if worker["state"] == "ready"}
            return len(ready - set(without)) == len(workers) == WORKERS and workers

        return wait_until(whole, timeout_s=START_TIMEOUT_S)

    def tell_story(self, under_way=None):
        text = ""
        for number, chunk in enumerate(self.client.completions.create(**STORY, stream=True, extra_body=ENDLESS)):
            text += chunk.choices[0].text
            if number == 20 and under_way:
                under_way.set()
        return text

    @contextlib.contextmanager
    def under_load(self, story, on_ray=True):
        """Runs load clients and repeats the `story` request throughout the block. No request may fail or differ."""
        clients = [self.head.address, self.load_node.address]
        spread = ["--clients=2", "--ray-address=auto", *(f"--client-host={each}" for each in clients)]
        command = [
            *("tokenyard", "bench", f"http://{self.frontend.address}:8000", "--api-key=client-key", "--json"),
            *("--request-rate=0.5", "--duration=900", "--random-input-len=48", "--random-output-len=24"),
        ]
        bench = self.run_on_head(*command, *spread) if on_ray else self.load_node.run(command)
        wait_until(lambda: "Stage 1/1" in bench.log or not bench.running)
        under_way, done = threading.Event(), threading.Event()

        def repeat():
            answers = []
            while not done.is_set():
                answers.append(self.tell_story(under_way))
            return answers

        with ThreadPoolExecutor(1) as threads:
            answers = threads.submit(repeat)
            try:
                wait_until(lambda: under_way.is_set() or answers.done())
                yield
            finally:
                done.set()
        bench.send_signal(signal.SIGINT)
        report = json.loads(bench.finish()[1])
        assert set(answers.result()) == {story}
        assert report["completed"] > 0 and report["failed"] == 0, report["stages"][0]["failures"]
        if on_ray:
            assert [client["host"] for client in report["clients"]] == clients


@pytest.fixture(scope="module")
def started(smollm2):
    with network() as net:
        yield Cluster(net)


@pytest.fixture
def cluster(started):
    """A cluster that the tests share. Each test but the last leaves it with all its hosts and workers."""
    try:
        started.wait_until_whole()
        yield started
    finally:
        started.network.print_logs()


@pytest.fixture(scope="module")
def story(started):
    started.wait_until_whole()
    return started.tell_story()


def records(program):
    return [json.loads(line) for line in program.log.splitlines() if line.startswith("{")]


def test_prefill_and_decode_run_on_different_hosts_and_pass_kv(cluster, story):
    workers = cluster.workers().values()
    assert sorted(worker["role"] for worker in workers) == ["decode", "decode", "prefill"]
    assert {worker["host"] for worker in workers} == cluster.nodes.keys()
    assert sum(worker["blocks_fetched"] for worker in workers if worker["role"] == "decode") >= 3


def test_a_request_can_be_followed_through_the_logs_which_hold_no_prompt_or_key(cluster):
    cluster.client.completions.create(
        model=SMOLLM2,
        prompt="A private matter",
        max_tokens=4,
        extra_body=ENDLESS,
        extra_headers={"X-Request-Id": "r-7"},
    )

    def processes():
        found = [each for program in (cluster.http, cluster.router, cluster.supervisor) for each in records(program)]
        return {each["process"].split("-")[0] for each in found if each.get("request_id") == "r-7"}

    wait_until(lambda: processes() == {"frontend", "router", "prefill", "decode"})
    for program in cluster.network.programs:
        assert not any(text in program.log for text in ("private matter", *cluster.release.secrets.values()))


@pytest.mark.parametrize(("secret", "expected_error"), [("", "`tokenyard secret`"), ("x" * 40, "refuses this process")])
def test_a_worker_without_the_secret_cannot_join(cluster, smollm2, secret, expected_error):
    before = cluster.workers().keys()
    command = ["tokenyard", "worker", smollm2, "--engine=simulated", "--router=tokenyard-router:7000"]
    stranger = cluster.frontend.run(command, {"TOKENYARD_SECRET": secret})
    wait_until(lambda: expected_error in stranger.log)
    assert cluster.workers().keys() == before
    if secret:
        stranger.send_signal(signal.SIGKILL)
    assert stranger.finish()[0] != 0


def test_no_stream_is_lost_when_a_host_is_cut_off(cluster, story):
    with cluster.under_load(story):
        [victim, *_] = wait_until(
            lambda: [each for each in cluster.workers().values() if each["role"] == "decode" and each["running"]]
        )
        host, _ = cluster.nodes[victim["host"]]
        host.cut_off()
        wait_until(lambda: f"Worker {victim['id']} " in "".join(warnings_of(cluster.supervisor)))
        # No node has room for its replacement, so Ray's autoscaler is asked for one.
        wait_until(lambda: cluster.run_on_head("python", "-c", DEMANDS).finish() == (0, "[{'CPU': 1.0}]\n"))
        spare = cluster.add_node()
        workers = cluster.wait_until_whole(without=[victim["id"]])
    assert spare.address in [worker["host"] for worker in workers.values()]
    assert any(victim["id"] in warning for warning in warnings_of(cluster.http))
    host.destroy()


def warnings_of(program):
    return [each["message"] for each in records(program) if each["level"] == "warning"]


def test_a_new_supervisor_adopts_the_workers(cluster, story):
    before = cluster.workers().keys()
    cluster.supervisor.send_signal(signal.SIGKILL)
    assert cluster.tell_story() == story
    cluster.supervisor = cluster.start("supervisor", cluster.head)
    wait_until(lambda: all(f"Adopting worker {name}" in cluster.supervisor.log for name in before))
    cluster.client.completions.create(model=SMOLLM2, prompt="Hi", max_tokens=2, extra_headers={"X-Request-Id": "r-8"})
    wait_until(lambda: "r-8" in cluster.supervisor.log)
    assert cluster.workers().keys() == before


def test_no_stream_is_lost_when_the_workers_are_replaced_one_by_one(cluster, story):
    """First a node is stopped, as Kubernetes stops a pod. Then the supervisor gets new settings for every worker."""
    with cluster.under_load(story):
        leaver = next(each for each in cluster.workers().values() if each["role"] == "decode")
        _, node = cluster.nodes[leaver["host"]]
        node.send_signal(signal.SIGTERM)
        cluster.add_node()
        wait_until(lambda: f"Worker {leaver['id']} has drained." in cluster.supervisor.log)
        node.finish(120)
        old = cluster.wait_until_whole(without=[leaver["id"]])

        cluster.supervisor.send_signal(signal.SIGTERM)
        assert cluster.supervisor.finish()[0] == 0
        cluster.flags.append("--kv-transfer=plain")
        cluster.supervisor = cluster.start("supervisor", cluster.head, *cluster.flags)
        cluster.wait_until_whole(without=old)
    assert all(f"Worker {name} has drained." in cluster.supervisor.log for name in old)
    assert cluster.tell_story() == story
    assert any(worker["blocks_fetched"] for worker in cluster.workers().values())


def test_the_workers_serve_on_without_the_head_and_are_adopted_when_it_returns(cluster, story):
    """The head is killed, which ends the supervisor beside it. They come back at another address, as a pod does."""
    before = {name: worker["pid"] for name, worker in cluster.workers().items()}
    with cluster.under_load(story, on_ray=False):
        cluster.head_node.send_signal(signal.SIGKILL)
        assert cluster.supervisor.finish(30)[0] != 0
        cluster.head.destroy()
        time.sleep(HEAD_AWAY_S)
        cluster.start_head()
        wait_until(lambda: all(f"Adopting worker {name}" in cluster.supervisor.log for name in before))
    assert {name: worker["pid"] for name, worker in cluster.workers().items()} == before
    assert not warnings_of(cluster.supervisor)

    # The nodes take orders from the new head.
    victim = next(each for each in cluster.workers().values() if each["role"] == "decode")
    host, _ = cluster.nodes[victim["host"]]
    assert host.run(["sh", "-c", f"kill -KILL {victim['pid']}"]).finish()[0] == 0
    wait_until(lambda: any(name not in before for name in cluster.workers()))
