"""Through any failure in the fleet, a stream on the real model has exactly the tokens of an undisturbed worker."""

import os
import signal
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.e2e.fleet import serving
from tests.waiting import wait_until
from tests.worker.requests import random_prompt

pytestmark = pytest.mark.slow

SHORT, LONG = random_prompt(70, vocab_size=9000), random_prompt(1500, vocab_size=9000)
TOKENS = 150


class Stream:
    """Two seeded choices with penalties, read on a thread. The same salt finds the same cache."""

    def __init__(self, server, prompt=SHORT, salt=None):
        self.choices = [[], []]
        self.finishes = []
        self.salt = salt or uuid.uuid4().hex
        chunks = server.client.completions.create(
            model=server.model,
            prompt=prompt,
            max_tokens=TOKENS,
            n=2,
            seed=7,
            temperature=0.9,
            frequency_penalty=0.3,
            presence_penalty=0.2,
            logprobs=1,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"repetition_penalty": 1.1, "ignore_eos": True, "cache_salt": self.salt},
        )
        self._reading = ThreadPoolExecutor(1).submit(self._read, chunks)

    def _read(self, chunks):
        for chunk in chunks:
            self.usage = chunk.usage
            for choice in chunk.choices:
                self.finishes += filter(None, [choice.finish_reason])
                if logprobs := choice.logprobs:
                    self.choices[choice.index] += zip(logprobs.tokens, logprobs.token_logprobs, strict=True)

    def wait_for(self, tokens):
        wait_until(lambda: min(map(len, self.choices)) >= tokens, 120)

    def result(self):
        self._reading.result()
        assert (self.finishes, self.usage.completion_tokens) == (["length"] * 2, 2 * TOKENS)
        return self.choices


@pytest.fixture(scope="module")
def on_cpu(smollm2):
    return smollm2, "--device", "cpu"


@pytest.fixture(scope="module")
def undisturbed(on_cpu):
    with serving(*on_cpu) as server:
        return {"short": Stream(server).result(), "long": Stream(server, LONG).result()}


def by_role(server):
    return {worker["role"]: worker for worker in server.workers()}


def settled(server):
    wait_until(lambda: len(server.workers()) == 2, 300)
    yield server
    server.wait_until_idle()


class TestMixedWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def fleet(on_cpu, undisturbed):
        with serving(*on_cpu, "--workers", 2) as server:
            yield server

    @pytest.fixture
    def server(self, fleet):
        yield from settled(fleet)

    def test_a_worker_killed_in_prefill(self, server, undisturbed):
        stream = Stream(server, LONG)
        with server.replacing(worker := server.busy_worker()):
            os.kill(worker["pid"], signal.SIGKILL)
            assert stream.choices == [[], []]
            assert stream.result() == undisturbed["long"]

    def test_a_worker_killed_in_decode(self, server, undisturbed):
        stream, before = Stream(server), server.resumptions("crash")
        stream.wait_for(10)
        with server.replacing(worker := server.busy_worker()):
            os.kill(worker["pid"], signal.SIGKILL)
            assert stream.result() == undisturbed["short"]
        assert server.resumptions("crash") == before + 2

    def test_a_worker_frozen_and_then_thawed(self, server, undisturbed):
        stream, before = Stream(server), server.resumptions("crash")
        stream.wait_for(10)
        worker = server.busy_worker()
        os.kill(worker["pid"], signal.SIGSTOP)
        wait_until(lambda: server.resumptions("crash") == before + 2)
        os.kill(worker["pid"], signal.SIGCONT)  # its stale deltas now race with the new ones
        assert stream.result() == undisturbed["short"]
        wait_until(lambda: worker["id"] in [each["id"] for each in server.workers()])

    def test_a_drained_worker_hands_over_its_kv(self, server, undisturbed):
        stream, before = Stream(server), server.resumptions("drain")
        stream.wait_for(30)
        worker = server.busy_worker()
        [heir] = [each for each in server.workers() if each["id"] != worker["id"]]
        shared = len(SHORT) // 16
        whole_blocks = shared + sum((len(SHORT) + len(tokens) - 1) // 16 - shared for tokens in stream.choices)
        with server.replacing(worker):
            # Not `tokenyard drain`: on busy cores, the stream can end before that command has started.
            urllib.request.urlopen(f"{server.url}/fleet/{worker['id']}/drain", data=b"", timeout=60).close()
            assert stream.result() == undisturbed["short"]
        assert server.resumptions("drain") == before + 2
        [fetched] = [each["blocks_fetched"] for each in server.workers() if each["id"] == heir["id"]]
        assert fetched - heir["blocks_fetched"] >= whole_blocks

    def test_the_router_killed_and_its_index_rebuilt(self, server, undisturbed):
        stream, before, router = Stream(server), server.resumptions(""), server.fleet()["router"]
        stream.wait_for(10)
        os.kill(router["pid"], signal.SIGKILL)
        assert stream.result() == undisturbed["short"]
        assert server.resumptions("") == before
        wait_until(lambda: server.fleet()["router"] != router and len(server.workers()) == 2)
        fetched = [worker["blocks_fetched"] for worker in server.workers()]
        for _ in range(2):  # a router with no index would send one of two to the cold worker
            server.wait_until_idle()
            again = server.client.completions.create(
                model=server.model, prompt=SHORT, max_tokens=1, extra_body={"cache_salt": stream.salt}
            )
            assert again.usage.prompt_tokens_details.cached_tokens == 64
        assert [worker["blocks_fetched"] for worker in server.workers()] == fetched


class TestPrefillAndDecodeWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def fleet(on_cpu, undisturbed):
        with serving(*on_cpu, "--workers", 1, "--prefill-workers", 1, "--disaggregate", "always") as server:
            yield server

    @pytest.fixture
    def server(self, fleet):
        yield from settled(fleet)

    def test_disaggregated(self, server, undisturbed):
        before = by_role(server)["decode"]["blocks_fetched"]
        assert Stream(server, LONG).result() == undisturbed["long"]
        assert by_role(server)["decode"]["blocks_fetched"] - before == len(LONG) // 16

    @pytest.mark.parametrize("victim", ["prefill", "decode"])
    def test_a_worker_killed_in_a_fetch(self, server, undisturbed, victim):
        """The workers are stopped in turn, so that the fetch is asked for and cannot be answered."""
        workers = by_role(server)
        os.kill(workers["decode"]["pid"], signal.SIGSTOP)
        stream = Stream(server)
        stream.wait_for(1)
        os.kill(workers["prefill"]["pid"], signal.SIGSTOP)
        os.kill(workers["decode"]["pid"], signal.SIGCONT)
        wait_until(lambda: by_role(server)["decode"]["blocks_in_use"])
        assert list(map(len, stream.choices)) == [1, 1]
        with server.replacing(workers[victim]):
            os.kill(workers[victim]["pid"], signal.SIGKILL)
            if victim == "decode":
                os.kill(workers["prefill"]["pid"], signal.SIGCONT)
            assert stream.result() == undisturbed["short"]


def test_a_stream_waits_for_the_replacement_of_the_only_worker(smollm2):
    """On the simulated engine, whose workers start well within the wait even on a busy machine."""
    with serving(smollm2, "--engine", "simulated") as server:
        expected, [worker] = Stream(server).result(), server.workers()
        stream = Stream(server)
        os.kill(worker["pid"], signal.SIGKILL)
        wait_until(lambda: httpx2.get(f"{server.url}/health").status_code == 503)
        assert stream.result() == expected
        assert server.resumptions("crash") == 2
