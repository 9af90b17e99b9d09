"""The openai SDK against the real processes and the real model."""

import socket
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import httpx2
import msgspec
import openai
import pytest
from transformers import AutoTokenizer

from tests.e2e.fleet import serving
from tests.waiting import wait_until
from tests.worker.checkpoints import reference_greedy, reference_logits, reference_model
from tests.worker.requests import random_prompt

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(smollm2):
    with serving(smollm2, "--workers", 2, "--device", "cpu", "--served-model-name", "smol") as server:
        yield server


@pytest.fixture(scope="module")
def model(smollm2):
    return reference_model(smollm2)


def chat(server, messages=QUESTION, **fields):
    return server.client.chat.completions.create(model="smol", messages=messages, **fields)


def complete(server, prompt, **fields):
    return server.client.completions.create(model="smol", prompt=prompt, **fields)


def test_a_greedy_chat_is_the_answer_that_transformers_gives(server, smollm2, model):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    answer = chat(server, temperature=0)
    expected = reference_greedy(model, prompt, answer.usage.completion_tokens)
    assert answer.choices[0].message.content + tokenizer.eos_token == tokenizer.decode(expected)
    assert "Paris" in answer.choices[0].message.content
    assert (answer.choices[0].finish_reason, answer.usage.prompt_tokens) == ("stop", len(prompt))


def test_a_stream_adds_up_to_the_whole_answer(server):
    fields = {"seed": 11, "n": 3, "temperature": 1.2, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **fields)
    options = {"stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(model="smol", messages=QUESTION, **fields, **options) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot

    def essence(answer):
        return [(each.message.content, each.finish_reason, each.logprobs.content) for each in answer.choices]

    assert essence(streamed) == essence(whole)
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens
    assert len({choice.message.content for choice in whole.choices}) == 3


def test_a_stop_string_ends_the_text_before_it(server):
    free = complete(server, "One, two, three,", temperature=0, max_tokens=8).choices[0].text
    stopped = complete(server, "One, two, three,", temperature=0, max_tokens=8, stop=free[8:11]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (free[: free.index(free[8:11])], "stop")


def test_echoed_logprobs_are_transformers_own_even_when_the_prompt_is_cached(server, model):
    prompts = [random_prompt(50, vocab_size=9000), [11, 14]]
    first, second = (complete(server, prompts, echo=True, logprobs=1, max_tokens=1, temperature=0) for _ in range(2))
    assert first.choices == second.choices
    for choice, prompt in zip(first.choices, prompts, strict=True):
        rows = reference_logits(model, prompt).log_softmax(1)
        expected = [*(rows[index, token].item() for index, token in enumerate(prompt[1:])), rows[-1].max().item()]
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_a_seeded_request_is_the_same_among_unseeded_ones(server):
    def ask(seed):
        return complete(server, "The sea", seed=seed, temperature=1, max_tokens=12, logprobs=2).choices

    with ThreadPoolExecutor(9) as clients:
        crowd = list(clients.map(ask, [None] * 4 + [5] + [None] * 4))
    assert crowd[4] == ask(5)
    assert len({choices[0].text for choices in crowd}) == 9


def test_a_repeated_prefix_goes_to_the_worker_that_has_it(server):
    def cached_tokens(turn, prefix):
        server.wait_until_idle()  # a worker that the router still takes for busy would be spared
        usage = complete(server, [*random_prompt(64, prefix, 9000), 100 + turn], max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    fetched = [worker["blocks_fetched"] for worker in server.workers()]
    assert [cached_tokens(*each) for each in enumerate([1, 2, 2, 2, 1, 1])] == [0, 0, 64, 64, 64, 64]
    assert [worker["blocks_fetched"] for worker in server.workers()] == fetched


def endless(server, prompt):
    return complete(server, prompt, max_tokens=4000, stream=True, extra_body={"ignore_eos": True})


def test_unrelated_requests_spread(server):
    server.wait_until_idle()
    streams = [endless(server, random_prompt(20, seed)) for seed in range(4)]
    wait_until(lambda: [worker["running"] for worker in server.workers()] == [2, 2])
    for stream in streams:
        stream.close()
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("prompt_tokens", [1, 6000], ids=["decode", "prefill"])
def test_a_client_that_leaves_frees_its_blocks(server, stream, prompt_tokens):
    fields = {"prompt": random_prompt(prompt_tokens), "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    body, address = msgspec.json.encode(fields), urllib.parse.urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: any(worker["blocks_in_use"] for worker in server.workers()))
    server.wait_until_idle()


def test_bad_requests_are_named_and_leave_a_stream_unharmed(server):
    expected = complete(server, "Tides", temperature=0, max_tokens=20).choices[0].text
    stream = complete(server, "Tides", temperature=0, max_tokens=20, stream=True)
    for param, fields in [
        ("logit_bias", {"prompt": "x", "logit_bias": {"49152": 1}}),
        ("prompt", {"prompt": [49152]}),
        ("prompt", {"prompt": []}),
        ("prompt", {"prompt": [1] * 8192}),
        ("seed", {"prompt": "x", "seed": 10**24}),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            complete(server, **fields)
        assert refusal.value.param == param
    assert "".join(chunk.choices[0].text for chunk in stream) == expected


def test_the_operators_routes_describe_the_fleet(server):
    chat(server, max_tokens=1)
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("smol", 8192)]
    assert [httpx2.get(f"{server.url}/{route}").status_code for route in ("health", "live", "openapi.json")] == [
        200
    ] * 3
    assert 'tokenyard_workers{model="smol",role="both",state="ready"} 2.0' in httpx2.get(f"{server.url}/metrics").text
