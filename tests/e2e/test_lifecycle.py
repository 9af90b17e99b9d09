"""The processes of `tokenyard serve`: how each is confined, and how it is replaced."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.e2e.fleet import START_TIMEOUT_S, TOKENYARD, serving
from tests.waiting import wait_until
from tests.worker.checkpoints import make_checkpoint
from tokenyard.worker.machine import held_bytes

slow = pytest.mark.slow

TELL_ENVIRONMENT = """
import os, signal
names = "HOME", "OMP_NUM_THREADS", "OMP_WAIT_POLICY"
signal.signal(signal.SIGUSR2, lambda *_: print("environment:", *map(os.environ.get, names)))
"""

# Once the file has a number, that is all the memory there is for ranks.
LIMIT_MEMORY = """
import pathlib, psutil
def limited(real=psutil.virtual_memory):
    from tokenyard.worker.machine import held_bytes
    if not (limit := pathlib.Path(__file__).with_name("limit")).exists():
        return real()
    ranks = [each for each in psutil.Process().parent().children() if "ray::Rank" in "".join(each.cmdline())]
    return real()._replace(available=int(limit.read_text()) - sum(map(held_bytes, ranks)))
psutil.virtual_memory = limited
"""

SHORT_DRAIN_S = 2

# Drains get that deadline. A worker with a file named after its pid stops each stream after a few tokens.
HOLD_STREAMS = f"""
import os, sys, time
if sys.orig_argv[-1] == "supervisor":
    from tokenyard.deploy.supervisor import reconciler
    reconciler.DRAIN_S = {SHORT_DRAIN_S}
if any("default_worker.py" in word for word in sys.orig_argv):
    from tokenyard.worker.engine.engine import Engine
    def held(engine, *args, real=Engine.step, **hooks):
        has_begun = any(each.num_output_tokens > 4 for each in engine.scheduler._running)
        if has_begun and pathlib.Path(__file__).with_name(f"hold-{{os.getpid()}}").exists():
            return time.sleep(0.05) or []
        return real(engine, *args, **hooks)
    Engine.step = held
"""


@pytest.fixture(scope="module")
def server(simulated):
    """A server that the tests share. Each test leaves it with all its processes running."""
    with serving(*simulated, "--frontends", 2, "--served-model-name", "tiny") as server:
        wait_until(lambda: all(map(is_serving, server.children("frontend"))), 120)
        yield server


def is_serving(frontend):
    """Whether a process has connected to the router or to a worker."""
    return any(connection.raddr for connection in frontend.net_connections())


def assert_serves(server):
    assert server.chat(4).usage.completion_tokens == 4


def assert_listens_on_loopback_only(server):
    pids = {process.pid for process in server.processes()}
    hosts = {each.laddr.ip for each in psutil.net_connections() if each.pid in pids and not each.raddr}
    assert hosts - {"::1", "::ffff:127.0.0.1"} == {"127.0.0.1"}


def drain(worker_id, url):
    return subprocess.run([TOKENYARD, "drain", worker_id, "--url", url], capture_output=True, text=True)


def test_the_printed_curl_line_works(server):
    assert "SIMULATED" in server.log
    [curl] = [line for line in server.log.splitlines() if line.lstrip().startswith("curl ")]
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    assert '"chat.completion"' in subprocess.check_output(curl, shell=True, text=True)


def test_every_process_listens_on_loopback_only(server):
    assert "raylet" in [process.name() for process in server.processes()]
    assert_listens_on_loopback_only(server)


def test_no_other_user_can_reach_rays_files(server):
    [supervisor] = server.children("supervisor")
    assert Path(supervisor.cwd()).stat().st_mode & 0o077 == 0


def test_a_worker_runs_at_the_launchers_priority(server):
    assert psutil.Process(server.workers()[0]["pid"]).nice() == psutil.Process(server.process.pid).nice()


def test_each_frontend_logs_under_a_name_of_its_own(server):
    assert set(re.findall(r" INFO (frontend\S*):", server.log)) == {"frontend-1", "frontend-2"}


def test_a_killed_router_is_replaced(server):
    old = server.fleet()["router"]["pid"]
    os.kill(old, signal.SIGKILL)
    assert_serves(server)
    wait_until(lambda: server.fleet()["router"]["pid"] != old and server.workers(), 60)
    assert_serves(server)


@slow
def test_a_frozen_router_is_replaced(server):
    old = server.fleet()["router"]["pid"]
    os.kill(old, signal.SIGSTOP)
    assert_serves(server)
    wait_until(lambda: server.fleet()["router"]["pid"] != old and server.workers(), 120)


def test_killed_frontends_are_replaced_on_the_same_port(server):
    old = server.children("frontend")
    assert len(old) == 2
    for frontend in old:
        frontend.kill()
    psutil.wait_procs(old)
    assert_serves(server)
    wait_until(lambda: len(set(server.children("frontend")) - set(old)) == 2)


def test_a_killed_worker_is_replaced_and_ray_says_nothing(server):
    [worker] = server.workers()
    with server.replacing(worker):
        os.kill(worker["pid"], signal.SIGKILL)
    assert_serves(server)
    assert f"Worker {worker['id']} died" in server.log
    assert "raylet" not in server.log


def test_a_drained_worker_is_replaced_and_as_the_last_one_serves_until_then(server):
    [worker] = server.workers()
    with server.replacing(worker):
        assert drain(worker["id"], server.url).returncode == 0
        wait_until(lambda: worker["id"] not in [each["id"] for each in server.workers()], START_TIMEOUT_S)
        assert server.workers()
    wait_until(lambda: f"Worker {worker['id']} has drained." in server.log)


@slow
def test_a_stream_outlasts_an_update_of_the_last_worker_with_room_beside_it_and_without(splittable, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LIMIT_MEMORY + HOLD_STREAMS)
    path, kv_bytes = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]), 2**28
    flags = "--kernels", "torch", "--kv-cache-memory-bytes", kv_bytes

    def answer_of(chunks):
        return [(chunk.system_fingerprint, chunk.choices[0].delta.content) for chunk in chunks]

    def update_under_a_stream(seed, states):
        """Replaces the weights and the worker, and holds a stream until the drain's deadline has passed."""
        [old] = server.workers()
        expected = answer_of(server.chat(24, stream=True, temperature=0))
        (hold := tmp_path / f"hold-{old['pid']}").touch()
        stream = server.chat(24, stream=True, temperature=0)
        server.busy_worker()
        new_weights = make_checkpoint(tmp_path / str(seed), "qwen3", seed=seed, vocab_size=49152) / "model.safetensors"
        new_weights.replace(splittable / new_weights.name)
        with server.replacing(old):
            assert drain(old["id"], server.url).returncode == 0
            wait_until(lambda: server.workers("draining"), START_TIMEOUT_S)
            time.sleep(2 * SHORT_DRAIN_S)
            assert {each["state"] for each in server.fleet()["workers"]} - {"starting"} == states
            hold.unlink()
            assert answer_of(stream) == expected
        wait_until(lambda: len(server.fleet()["workers"]) == 1)
        assert server.workers()[0]["identity"] != old["identity"]

    with serving(splittable, *flags, env={"PYTHONPATH": path}) as server:
        update_under_a_stream(1, states={"draining", "ready"})
        held = held_bytes(psutil.Process(server.workers()[0]["pid"]))
        (tmp_path / "limit").write_text(str(kv_bytes + held * 3 // 2))
        update_under_a_stream(2, states={"draining"})
        assert_serves(server)
        assert "has no memory to load in" in server.log


def test_draining_an_unknown_worker_names_the_known_ones(server):
    refused = drain("nobody", server.url)
    assert refused.returncode == 1
    [line] = refused.stderr.splitlines()
    assert "'nobody'" in line and server.workers()[0]["id"] in line


@slow
def test_a_worker_has_the_users_environment_and_prints_to_the_terminal(simulated, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(TELL_ENVIRONMENT)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    on_one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), TOKENYARD]
    with serving(*simulated, "--workers", 2, program=on_one_core, env={"PYTHONPATH": str(tmp_path)}) as server:
        os.kill(server.workers()[0]["pid"], signal.SIGUSR2)
        [line] = wait_until(lambda: [line for line in server.log.splitlines() if "environment:" in line])
    assert line == f"environment: {os.environ['HOME']} None passive"


@slow
def test_sigterm_drains_a_worker(server):
    [worker] = server.workers()
    with server.replacing(worker):
        os.kill(worker["pid"], signal.SIGTERM)
    wait_until(lambda: f"Worker {worker['id']} has drained." in server.log)


@slow
def test_a_frozen_worker_is_killed_and_replaced(server):
    [worker] = server.workers()
    with server.replacing(worker):
        os.kill(worker["pid"], signal.SIGSTOP)
    wait_until(lambda: not psutil.pid_exists(worker["pid"]))
    assert_serves(server)


@slow
@pytest.mark.parametrize("victim", ["supervisor", "raylet", "gcs_server"])
def test_ray_and_its_supervisor_are_replaced_together(server, victim):
    [worker], [supervisor] = server.workers(), server.children("supervisor")
    ray = supervisor.children(recursive=True)
    with server.replacing(worker):
        {"supervisor": supervisor, **{process.name(): process for process in ray}}[victim].kill()
    assert_serves(server)
    assert not set(ray) & set(server.processes())


@slow
def test_the_ranks_of_a_worker_are_replaced_together(splittable):
    def ranks():
        return {process for process in server.processes() if process.name().startswith("ray::Rank")}

    with serving(splittable, "--tensor-parallel", 2, "--device", "cpu") as server:
        [worker], old = server.workers(), ranks()
        [follower] = [rank for rank in old if rank.pid != worker["pid"]]
        with server.replacing(worker):
            follower.kill()
        wait_until(lambda: not ranks() & old)
        assert len(ranks()) == 2
        assert_listens_on_loopback_only(server)
        assert_serves(server)
