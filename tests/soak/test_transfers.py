"""Handovers whose lender or reader is killed, and a disk tier whose files are damaged. By default it is one round."""

import contextlib
import os
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from tests.e2e.fleet import START_TIMEOUT_S, serving
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

SECONDS = float(os.environ.get("SOAK_SECONDS", 0))
SEED = int(os.environ.get("SOAK_SEED", 0))
PROMPT = random.Random(SEED).choices(range(1000, 2000), k=500)  # one step, and 23 MB of KV
FLAGS = "--device", "cpu", "--workers", 2, "--prefill-workers", 1, "--disaggregate", "always", "--max-model-len", 512
ONE_PROMPT = "--kv-cache-memory-bytes", "24M", "--kv-offloading-size", 24 / 1024  # so that the next evicts it
TRIES = 10


def answer(server, salt=None):
    body = {"cache_salt": salt or uuid.uuid4().hex, "ignore_eos": True}
    [choice] = server.client.completions.create(
        model=server.model, prompt=PROMPT, max_tokens=3, seed=1, logprobs=3, extra_body=body
    ).choices
    return choice.text, choice.logprobs.top_logprobs


def kill_in_mid_transfer(server, victim):
    """Freezes the lender once a reader has begun, and kills one of the two if that holds up the answer."""

    def readers():
        return [each for each in server.workers() if each["role"] == "decode" and each["blocks_in_use"]]

    [lender] = [each for each in server.workers() if each["role"] == "prefill"]
    processes = {each.pid: each for each in server.processes()}
    for _ in range(TRIES):
        server.wait_until_idle()
        with ThreadPoolExecutor(1) as thread:
            answering = thread.submit(answer, server)
            wait_until(lambda: readers() or answering.done(), poll_s=0.002)  # noqa: B023
            processes[lender["pid"]].suspend()
            try:
                if stalled := not wait([answering], timeout=1.5).done and readers():
                    killed = lender if victim == "lender" else stalled[0]
                    processes[killed["pid"]].kill()
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    processes[lender["pid"]].resume()
            if stalled:
                return killed["id"], answering.result()
    raise AssertionError(f"{TRIES} handovers ended before their lender could be frozen.")


def damage(path, rng):
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        place = rng.randrange(1, max(path.stat().st_size, 2))
        if rng.random() < 0.3:
            file.truncate(place)
        else:
            os.pwrite(file.fileno(), bytes(octet ^ 0x40 for octet in os.pread(file.fileno(), 1, place)), place)


def test_killed_lenders_and_readers_and_damaged_files_change_no_answer_and_leave_no_pin(smollm2, tmp_path):
    rng, rounds = random.Random(SEED), 0
    with serving(smollm2, *FLAGS, *ONE_PROMPT, "--kv-disk-path", tmp_path, "--kv-disk-size", 0.5) as server:
        until_s, expected = time.monotonic() + SECONDS, answer(server)
        while not rounds or time.monotonic() < until_s:
            rounds += 1
            assert answer(server, revisited := f"round {rounds}") == expected
            assert answer(server) == expected
            for path in tmp_path.glob("*/*/" + "?" * 32):
                damage(path, rng)
            assert answer(server, revisited) == expected
            assert max(each["kv_fetch_bytes_per_s"] or 0 for each in server.workers()) > 1e6

            killed = set()
            for victim in "reader", "lender":
                worker, resumed = kill_in_mid_transfer(server, victim)
                assert resumed == expected
                killed.add(worker)
                wait_until(lambda: killed.isdisjoint(each["id"] for each in server.workers()))  # noqa: B023
            server.wait_until_idle()
            if SECONDS:
                wait_until(lambda: len(server.workers()) == 3, START_TIMEOUT_S)
        print(f"\ntransfers: {rounds} rounds")
        assert "is damaged" in server.log and "Traceback" not in server.log
        assert {each["kv_transport"] for each in server.workers()} == {"zeromq-encrypted"}
