"""Several load clients act as one."""

import asyncio
import json
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.bench.process import bench_process
from tests.bench.server_double import healthy, silent
from tests.waiting import wait_until
from tokenyard.bench.client import ClientSettings
from tokenyard.bench.loadtest import coordinator as coordinator_module
from tokenyard.bench.loadtest.coordinator import Coordinator, read_offset
from tokenyard.bench.loadtest.records import Host
from tokenyard.bench.loadtest.schedules import FixedSchedule
from tokenyard.bench.loadtest.sender import Sender
from tokenyard.bench.loadtest.traffic import Load, Stage, Synthetic
from tokenyard.deploy.console.api_endpoint import ApiEndpoint

SETTINGS = ClientSettings(timeout_s=30)


class Elsewhere(Sender):
    """A sender on a machine whose clock is `ahead_s` ahead."""

    def __init__(self, number, ahead_s):
        super().__init__(number, 2, SETTINGS)
        self._ahead_s = ahead_s

    async def clock_s(self):
        return await super().clock_s() + self._ahead_s

    async def send(self, stage, start_s):
        self.start_s = start_s - self._ahead_s
        return await super().send(stage, self.start_s)


def test_an_offset_is_right_to_within_its_stated_error():
    async def slow_to_answer():
        read_s = time.perf_counter() + 1000
        await asyncio.sleep(0.005)
        return read_s

    offset = asyncio.run(read_offset(slow_to_answer))
    assert abs(offset.ahead_s - 1000) <= offset.error_s


def test_clients_start_together_whatever_their_clocks_say(serve):
    stage = Stage(serve().url, Synthetic(4, 2), Load(request_rate=100), seed=1, num_prompts=10)
    early, late = Elsewhere(0, ahead_s=86_400), Elsewhere(1, ahead_s=-3600)
    coordinator = Coordinator([(Host("early", 0), early), (Host("late", 0), late)], on_progress=lambda _: None)
    asyncio.run(asyncio.wait_for(coordinator.run([ApiEndpoint(stage.url)], FixedSchedule([stage])), 30))
    [state] = coordinator.stage_states
    assert 1000 * abs(early.start_s - late.start_s) <= sum(each.clock_error_ms for each in state.reports.values())
    schedule = [(session.number, session.due_s) for session in stage.sessions()]
    assert sorted((record.session, record.due_s) for record in state.records) == schedule


def test_a_frozen_client_is_given_up_and_the_other_finishes(serve, monkeypatch):
    class Frozen(Sender):
        async def collect(self):
            await asyncio.Event().wait()

    monkeypatch.setattr("tokenyard.bench.loadtest.coordinator.SILENCE_S", 0.5)
    stage = Stage(serve().url, Synthetic(4, 2), Load(), seed=1, num_prompts=4)
    clients = [(Host("well", 0), Sender(0, 2, SETTINGS)), (Host("frozen", 0), Frozen(1, 2, SETTINGS))]
    coordinator = Coordinator(clients, on_progress=lambda _: None)
    asyncio.run(coordinator.run([ApiEndpoint(stage.url)], FixedSchedule([stage, stage])))
    [state] = coordinator.stage_states
    assert (len(state.records), state.reports[1].lost) == (2, "it stopped answering")


def test_a_cancellation_that_comes_with_a_clients_answer_is_not_lost(serve):
    class Cancelling(Sender):
        async def clock_s(self):
            self.readings = getattr(self, "readings", 0) + 1
            if self.readings == coordinator_module._CLOCK_READINGS:
                self.running.cancel()
            return await super().clock_s()

    async def run():
        sender.running = asyncio.current_task()
        await Coordinator([(Host("here", 0), sender)], on_progress=lambda _: None).run(
            [ApiEndpoint(stage.url)], FixedSchedule([stage])
        )

    sender, stage = Cancelling(0, 1, SETTINGS), Stage(serve().url, Synthetic(4, 2), Load(), seed=1, num_prompts=2)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run())


@pytest.mark.slow
def test_ray_actors_share_the_load_and_a_lost_one_is_reported(serve):
    server = serve(api_key="key")
    flags = "--request-rate 20,10,5 --burstiness inf --duration 2 --clients 2 --seed 1 --api-key key --save-detailed"
    with bench_process(f"{server.url} {flags} --json") as process:
        warm_ups, first_stage = 2, 40
        wait_until(lambda: len(server.bodies) > warm_ups + first_stage, timeout_s=120)
        descendants = psutil.Process(process.pid).children(recursive=True)
        victim = next(each.pid for each in descendants if each.name().startswith("ray::Sender"))
        os.kill(victim, signal.SIGKILL)
        test = json.loads(process.communicate(timeout=120)[0])

    whole, cut_short = test["stages"]
    assert [(each["session"], each["client"]) for each in whole["records"]] == [(n, n % 2) for n in range(40)]
    assert len(set(server.prompts[1:41])) == whole["completed"] == 40
    lost = [client["pid"] for client in test["clients"]].index(victim)
    assert sum(each["client"] != lost for each in cut_short["records"]) == 10
    assert any(f"client {lost}, on 127.0.0.1, stopped short" in warning for warning in test["warnings"])
    assert (process.returncode, test["whole"]) == (1, False)
    assert not psutil.wait_procs(descendants, timeout=30)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "send", "is_under_way"),
    [
        (signal.SIGHUP, os.kill, True),
        (signal.SIGHUP, os.killpg, True),  # as from a terminal that is closed
        (signal.SIGTERM, os.killpg, True),  # as from `timeout`
        (signal.SIGHUP, os.kill, False),
        (signal.SIGTERM, os.kill, False),
    ],
)
def test_a_signal_leaves_the_results_and_nothing_of_ray(serve, tmp_path, number, send, is_under_way):
    async def answer_one_stage(request, body):
        return await (healthy if len(server.bodies) <= 2 + 2 else silent)(request, body)

    def has_agents():
        return any("agent" in " ".join(each.cmdline()) for each in descendants())

    def descendants():
        return psutil.Process(process.pid).children(recursive=True)

    server, results = serve(answer_one_stage), tmp_path / "results.json"
    flags = f"--max-concurrency 2,4 --num-prompts 2 --clients 2 --result-filename {results}"
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # a short path, for Ray's sockets
        variables = os.environ | {"RAY_TMPDIR": scratch}
        with bench_process(f"{server.url} {flags}", env=variables, start_new_session=True) as process:
            wait_until((lambda: len(server.bodies) == 6) if is_under_way else has_agents, timeout_s=120, poll_s=0.1)
            started = descendants()
            send(process.pid, number)
            assert process.wait(60) != 0
        assert not psutil.wait_procs(started, timeout=3)[1]
        assert not list(Path(scratch).iterdir())
    assert results.exists() == is_under_way
    assert not is_under_way or json.loads(results.read_text())["completed"] == 2
