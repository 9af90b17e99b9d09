"""Several clients as one."""

import asyncio
import json
import os
import signal
import time

import psutil
import pytest

from tests.bench.process import bench_process
from tests.waiting import wait_until
from tokenyard.bench.client import ClientSettings
from tokenyard.bench.loadtest.conductor import Conductor, read_offset
from tokenyard.bench.loadtest.records import Host
from tokenyard.bench.loadtest.sender import Sender
from tokenyard.bench.loadtest.traffic import Load, Stage, Synthetic

SETTINGS = ClientSettings(timeout_s=30)


class Elsewhere(Sender):
    """Its machine's clock is `ahead_s` ahead."""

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
    conductor = Conductor([(Host("early", 0), early), (Host("late", 0), late)], on_progress=lambda _: None)
    asyncio.run(asyncio.wait_for(conductor.run([stage]), 30))
    [outcome] = conductor.outcomes
    assert 1000 * abs(early.start_s - late.start_s) <= sum(each.clock_error_ms for each in outcome.efforts.values())
    schedule = [(session.number, session.due_s) for session in stage.sessions()]
    assert sorted((record.session, record.due_s) for record in outcome.records) == schedule


def test_a_frozen_client_is_given_up_and_the_other_finishes(serve, monkeypatch):
    class Frozen(Sender):
        async def collect(self):
            await asyncio.Event().wait()

    monkeypatch.setattr("tokenyard.bench.loadtest.conductor.SILENCE_S", 0.5)
    stage = Stage(serve().url, Synthetic(4, 2), Load(), seed=1, num_prompts=4)
    clients = [(Host("well", 0), Sender(0, 2, SETTINGS)), (Host("frozen", 0), Frozen(1, 2, SETTINGS))]
    conductor = Conductor(clients, on_progress=lambda _: None)
    asyncio.run(conductor.run([stage, stage]))
    [outcome] = conductor.outcomes
    assert (len(outcome.records), outcome.efforts[1].lost) == (2, "it stopped answering")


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
