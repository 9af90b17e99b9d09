"""The compose file's commands and variables, each on a host of its own in place of a container."""

import openai
import pytest

from tests.cluster.hosts import network
from tests.deploy.compose import SETTINGS, processes_of, services
from tests.e2e.fleet import START_TIMEOUT_S
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


def test_the_cpu_profile_serves_a_request(smollm2, tmp_path):
    found = services("cpu", tmp_path, TOKENYARD_MODEL=smollm2, TOKENYARD_ENGINE="simulated")
    with network() as net:
        hosts = {name: net.add_host(name) for name in processes_of(found)}
        programs = [hosts[name].run(*process) for name, process in processes_of(found).items()]

        def healthy():
            assert all(program.running for program in programs)
            _, *check = found["frontend"]["healthcheck"]["test"]
            return hosts["frontend"].run(check).finish()[0] == 0

        wait_until(healthy, START_TIMEOUT_S, poll_s=2)
        url = f"http://127.0.0.1:{net.forward(hosts['frontend'], 8000)}/v1"
        with openai.OpenAI(base_url=url, api_key=SETTINGS["TOKENYARD_API_KEY"]) as client:
            answer = client.completions.create(model=str(smollm2), prompt="Hello", max_tokens=4)
        assert answer.usage.completion_tokens == 4
