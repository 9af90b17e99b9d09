"""A fleet put together by hand from `tokenyard router`, `frontend` and `worker`, with no Ray."""

import contextlib
import re
import signal
import socket
import subprocess
import urllib.request

import openai
import pytest

from tests.e2e.fleet import START_TIMEOUT_S, TOKENYARD
from tests.waiting import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


def get(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=60) as response:
        return response.read().decode()


@pytest.mark.slow
def test_components_find_each_other_in_any_order_and_end_cleanly(smollm2, tmp_path):
    router_port, metrics_port = free_port(), free_port()
    (tmp_path / "fleet.toml").write_text(
        f"model = '{smollm2}'\nrouter = '127.0.0.1:{router_port}'\nengine = 'simulated'"
    )
    with contextlib.ExitStack() as stack:

        def start(*words):
            with (tmp_path / words[0]).open("w") as log:
                process = stack.enter_context(subprocess.Popen([TOKENYARD, *map(str, words)], stderr=log))
            stack.callback(process.kill)
            return process

        frontend = start("frontend", "--config", tmp_path / "fleet.toml", "--port", 0)
        worker = start("worker", "--config", tmp_path / "fleet.toml")
        url = wait_until(lambda: re.search(r"Listening at (\S+)", (tmp_path / "frontend").read_text()), 120)[1]
        assert get(f"{url}/live") and not get(f"{url}/health")
        router = start("router", "--port", router_port, "--metrics-port", metrics_port)
        wait_until(lambda: get(f"{url}/health"), START_TIMEOUT_S, poll_s=0.2)

        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        answer = client.completions.create(
            model=str(smollm2), prompt="Hi", max_tokens=3, extra_body={"ignore_eos": True}
        )
        assert answer.usage.completion_tokens == 3
        exported = [get(f"{each}/metrics") for each in (url, f"http://127.0.0.1:{metrics_port}")]
        assert ["tokenyard_requests_total{" in text for text in exported] == [True, False]
        assert ["tokenyard_workers{" in text for text in exported] == [False, True]

        with (tmp_path / "fleet.toml").open("a") as config:
            config.write("\napi-key = 'new-key'")
        for process in (worker, router, frontend):
            process.send_signal(signal.SIGHUP)
        outcome = wait_until(lambda: re.search("SIGHUP: (.*)", (tmp_path / "frontend").read_text()), 120)[1]
        assert outcome == "Reloaded 1 frontend. No supervisor answers, so the workers are as they were."
        assert client.with_options(api_key="new-key").models.list().data and not get(f"{url}/v1/models")

        for process in (worker, frontend, router):
            process.terminate()
            assert process.wait(60) == 0
