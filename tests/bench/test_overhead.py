import asyncio
import subprocess

import pytest

from tests.frontend.site import MODEL, running_site
from tokenyard.bench import overhead
from tokenyard.frontend.inputs.model import load_model
from tokenyard.protocol.errors import SetupError


@pytest.fixture(scope="module")
def site(smollm2):
    with running_site(load_model(MODEL, smollm2)) as site:
        site.add_worker()
        yield site


@pytest.mark.parametrize("chat", [False, True])
def test_each_server_is_charged_its_own_processes_time_for_the_same_requests(site, monkeypatch, chat):
    for name, value in {"CLIENTS": 4, "STREAMS": 16, "STREAM_TOKENS": 32, "SHORT_REQUESTS": 64}.items():
        monkeypatch.setattr(overhead, name, value)
    requests = site.workers[0].requests
    requests.clear()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        servers = {f"http://127.0.0.1:{site.port}": [], f"127.0.0.1:{site.port}": [idle.pid]}
        found, given = asyncio.run(overhead.measure_overhead(servers, rounds=1, chat=chat))
    assert found.token_s[0] > 0 and found.request_s[0] > 0
    assert (given.token_s, given.request_s) == ([0], [0])
    first, second = (sorted(request.prompt.tokens for request in turn) for turn in (requests[8:88], requests[88:]))
    assert first == second and len(first) == 80


def test_a_pid_that_is_not_there_is_named(site):
    with pytest.raises(SetupError, match="no process 99999999"):
        asyncio.run(overhead.measure_overhead({f"127.0.0.1:{site.port}": [99_999_999]}))


def test_a_router_with_no_pid_is_not_taken_for_the_client_itself(serve):
    server = serve()
    server.fleet = {"router": {"pid": None}, "workers": []}
    with pytest.raises(SetupError, match=r"router of .* does not answer"):
        asyncio.run(overhead.measure_overhead({server.url: []}, rounds=0))
