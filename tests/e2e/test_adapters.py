"""One `tokenyard serve` with two frontends serves adapters: on a small real model, and on a simulated one.

The simulated model's steps are slow, so that its streams stay open while their adapters change.
"""

import os
import shutil
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from tests.adapters import write_adapter
from tests.e2e.fleet import START_TIMEOUT_S, serving
from tests.waiting import wait_until
from tests.worker.checkpoints import make_checkpoint
from tests.worker.requests import random_prompt

pytestmark = pytest.mark.slow

PROMPT, TOKENS = random_prompt(70, vocab_size=9000), 1500
SHAPES = {"model.layers.0.mlp.up_proj": (128, 64), "model.layers.1.mlp.down_proj": (64, 128)}
MANY = [f"many-{number}" for number in range(200)]
CONFIG = f"""
frontends = 2
admin-key = "admin"
allow-runtime-lora-updating = true
disaggregate = "always"
enable-lora = true

[[models]]
model = "real"
workers = 2
prefill-workers = 1
kv-cache-memory-bytes = "16M"
max-loras = 16
lora-modules = {[f"{name}={name}" for name in ("tuned", *MANY)]}

[[models]]
model = "real"
name = "slow"
engine = "simulated"
simulated-step-ms = 50
lora-modules = ["configured=configured"]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smollm2):
    folder = tmp_path_factory.mktemp("adapters")
    sizes = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 2048}
    make_checkpoint(folder / "real", "llama", **sizes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm2 / name, folder / "real" / name)
    for seed, name in enumerate(["tuned", *MANY]):
        write_adapter(folder / name, seed, SHAPES, lora_alpha=64)
    write_adapter(folder / "configured", 2)
    (folder / "fleet.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving("--config", "fleet.toml", cwd=folder) as server:
        yield server
        assert "Traceback" not in server.log


def post(server, path, **body):
    return httpx2.post(server.url + path, json=body, headers={"Authorization": "Bearer admin"}, timeout=START_TIMEOUT_S)


class Stream:
    """A seeded stream, read on a thread. It has a connection of its own, and so may reach either frontend."""

    def __init__(self, server, model, tokens=TOKENS, salt=None):
        self.tokens, self._closed = [], False
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="admin", max_retries=0, timeout=120)
        chunks = client.completions.create(
            model=model,
            prompt=PROMPT,
            max_tokens=tokens,
            seed=7,
            logprobs=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True, "cache_salt": salt or uuid.uuid4().hex, "return_tokens_as_token_ids": True},
        )
        self._reading = ThreadPoolExecutor(1).submit(self._read, client, chunks)

    def _read(self, client, chunks):
        with client:
            for chunk in chunks:
                self.usage = chunk.usage
                for logprobs in filter(None, (choice.logprobs for choice in chunk.choices)):
                    ids = (int(token.removeprefix("token_id:")) for token in logprobs.tokens)
                    self.tokens += zip(ids, logprobs.token_logprobs, strict=True)
                if self._closed:
                    return

    def close(self):
        self._closed = True
        self.result()

    def result(self):
        self._reading.result()
        return self.tokens


def workers(server, model):
    return [each for each in server.workers() if each["model"] == model]


def decoding(server, stream, model):
    """The worker of a stream, once that is past its prefill."""
    wait_until(lambda: len(stream.tokens) > 2)
    [worker] = wait_until(lambda: [w for w in workers(server, model) if w["running"] and w["role"] != "prefill"])
    return worker


def statuses_at_each_frontend(server, model):
    """Each frontend is stopped in turn, so that the other has to answer."""
    found = []
    for frontend in server.children("frontend"):
        frontend.suspend()
        try:
            found.append(post(server, "/v1/completions", model=model, prompt="Hi", max_tokens=1).status_code)
        finally:
            frontend.resume()
    return found


def test_an_adapter_that_one_frontend_loads_or_unloads_is_so_at_both(server, folder):
    write_adapter(folder / "new", 3)
    loaded = post(server, "/v1/load_lora_adapter", lora_name="new", lora_path="new", base_model_name="slow")
    assert (loaded.status_code, loaded.text) == (200, "Success: Loaded the adapter new.")
    assert statuses_at_each_frontend(server, "new") == [200, 200]
    assert [(each.id, each.parent) for each in server.client.models.list()][-2:] == [
        ("configured", "slow"),
        ("new", "slow"),
    ]
    wait_until(lambda: "new" in workers(server, "slow")[0]["adapters"])

    foreign = post(server, "/v1/load_lora_adapter", lora_name="x", lora_path="new", base_model_name="real")
    assert foreign.status_code == 400 and "trained for another model" in foreign.text
    (folder / "\x1b[2J").mkdir()
    empty = post(server, "/v1/load_lora_adapter", lora_name="x", lora_path="\x1b[2J", base_model_name="slow")
    assert r"\x1b[2J has no adapter_config.json" in empty.json()["error"]["message"]  # the log has the same line
    assert [post(server, "/v1/unload_lora_adapter", lora_name="new").status_code for _ in range(2)] == [200, 404]
    assert statuses_at_each_frontend(server, "new") == [404, 404]


def test_a_reloaded_name_shares_no_kv_and_an_open_stream_fails_over_to_the_old_bytes(server, folder):
    Stream(server, "configured", 1, salt="kept").result()
    stream, crashes = Stream(server, "configured", salt="kept"), server.resumptions("crash")
    worker = decoding(server, stream, "slow")
    shutil.copytree(folder / "configured", folder / "as-it-was")

    write_adapter(folder / "configured", 4)
    outcome = post(server, "/fleet/reload").json()["message"]
    assert outcome == "Reloaded 2 frontends. Replaced the adapter configured. The workers need no change."
    shutil.rmtree(folder / "configured")
    new = Stream(server, "configured", 4, salt="kept")
    assert new.result() != stream.tokens[:4] and new.usage.prompt_tokens_details.cached_tokens == 0

    with server.replacing(worker):
        os.kill(worker["pid"], signal.SIGKILL)
    resumed_at = len(stream.tokens)
    wait_until(lambda: len(stream.tokens) > resumed_at + 5)
    stream.close()
    assert server.resumptions("crash") == crashes + 1

    post(server, "/v1/load_lora_adapter", lora_name="old", lora_path="as-it-was", base_model_name="slow")
    assert stream.tokens == Stream(server, "old", len(stream.tokens)).result()


def test_two_hundred_adapters_take_turns_in_sixteen_slots_and_each_keeps_its_own_answer(server):
    def answer(name):
        fields = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 0}
        return tuple(server.client.completions.create(model=name, **fields).choices[0].logprobs.token_logprobs)

    with ThreadPoolExecutor(64) as threads:
        answers = list(threads.map(answer, MANY + MANY[::-1]))
    assert answers == answers[::-1] and len(set(answers)) == len(MANY)
    assert max(len(each["adapters"]) for each in workers(server, "real")) == 16


def test_a_stream_with_an_adapter_survives_a_prefill_handover_a_kill_and_a_drain(server, folder):
    shutil.rmtree(folder / "tuned")
    handovers, fetched = server.resumptions("prefill"), sum(w["blocks_fetched"] for w in workers(server, "real"))
    expected = Stream(server, "tuned").result()
    assert server.resumptions("prefill") == handovers + 1
    assert sum(w["blocks_fetched"] for w in workers(server, "real")) == fetched + len(PROMPT) // 16
    assert expected[:20] != Stream(server, "real", 20).result()
    # Scoring reuses no KV, so the prefill worker computes by itself what the two workers made together.
    body = {"prompt": PROMPT + [token for token, _ in expected[:20]], "max_tokens": 0, "echo": True, "logprobs": 0}
    scores = post(server, "/v1/completions", model="tuned", **body).json()["choices"][0]["logprobs"]["token_logprobs"]
    assert scores[len(PROMPT) :] == [logprob for _, logprob in expected[:20]]

    def kill(worker):
        os.kill(worker["pid"], signal.SIGKILL)

    def drain(worker):
        post(server, f"/fleet/{worker['id']}/drain")

    for cause, end in ("drain", drain), ("crash", kill):  # with no decode worker left, the prefill worker steps in
        server.wait_until_idle()
        stream, before = Stream(server, "tuned"), server.resumptions(cause)
        end(decoding(server, stream, "real"))
        assert stream.result() == expected
        assert server.resumptions(cause) == before + 1
