"""The compose file's commands and variables, each on a host of its own in place of a container."""

import os
import time

import openai
import pytest

from tests.cluster.hosts import network
from tests.deploy.compose import SETTINGS, processes_of, services
from tests.e2e.fleet import START_TIMEOUT_S
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


def test_the_cpu_profile_serves_and_keeps_its_worker_through_a_restart_of_the_head(smollm2, tmp_path):
    found = services("cpu", tmp_path, TOKENYARD_MODEL=smollm2, TOKENYARD_ENGINE="simulated")
    with network() as net:
        hosts = {name: net.add_host(name) for name in processes_of(found)}
        programs = {name: hosts[name].run(*process) for name, process in processes_of(found).items()}

        def healthy():
            assert all(program.running for program in programs.values())
            _, *check = found["frontend"]["healthcheck"]["test"]
            return hosts["frontend"].run(check).finish()[0] == 0

        wait_until(healthy, START_TIMEOUT_S, poll_s=2)
        url = f"http://127.0.0.1:{net.forward(hosts['frontend'], 8000)}"
        with openai.OpenAI(base_url=f"{url}/v1", api_key=SETTINGS["TOKENYARD_API_KEY"], max_retries=0) as client:

            def workers():
                answer = client.completions.create(model=str(smollm2), prompt="Hello", max_tokens=4)
                assert answer.usage.completion_tokens == 4
                return client.get(f"{url}/fleet", cast_to=object)["workers"]

            [worker] = workers()
            hosts["head"].destroy()
            time.sleep(float(os.environ.get("HEAD_AWAY_S", 0)))
            programs["head"] = net.add_host("head").run(*processes_of(found)["head"])
            wait_until(lambda: "Ray runtime started" in programs["head"].output, START_TIMEOUT_S)
            assert [each["id"] for each in workers()] == [worker["id"]]

            # The supervisor, which has stayed, can start workers through the new head.
            hosts["cpu-workers"].run(["sh", "-c", f"kill -TERM {worker['pid']}"])
            wait_until(lambda: worker["id"] not in [each["id"] for each in workers()], START_TIMEOUT_S, poll_s=0.5)
        assert healthy()
