"""A pool that grows under load and shrinks after it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.fleet import START_TIMEOUT_S, serving
from tests.waiting import wait_until

TOKENS = 100


@pytest.mark.slow
def test_a_step_in_load_scales_up_and_back_down_with_no_failed_request(smollm2):
    flags = "--min-workers", 1, "--max-workers", 3, "--max-num-seqs", 4, "--scale-up-delay", 2, "--scale-down-delay", 4
    with serving(smollm2, "--engine", "simulated", *flags) as server, ThreadPoolExecutor(16) as threads:

        def ask():
            fields = {"model": server.model, "prompt": "Hello", "seed": 1, "max_tokens": TOKENS, "stream": True}
            stream = server.client.completions.create(**fields, extra_body={"ignore_eos": True})
            return "".join(chunk.choices[0].text for chunk in stream)

        def keep_asking(until):
            answers = {ask()}
            while not until.is_set():
                answers.add(ask())
            return answers

        def has_workers(count):
            return wait_until(
                lambda: len(server.workers()) == len(server.fleet()["workers"]) == count, START_TIMEOUT_S, 0.2
            )

        expected, step_over, all_over = ask(), threading.Event(), threading.Event()
        clients = [threads.submit(keep_asking, until) for until in [all_over, *[step_over] * 15]]
        try:
            has_workers(3)
            wait_until(lambda: all(worker["running"] for worker in server.workers()))
            step_over.set()
            has_workers(1)
        finally:
            step_over.set()
            all_over.set()
        assert [client.result() for client in clients] == [{expected}] * 16
        wait_until(lambda: server.log.count("has drained.") == 2)
        assert "WARNING" not in server.log
