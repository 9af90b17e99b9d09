"""What a worker is told to do for a request."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from tests.frontend.scripted import EOS
from tests.frontend.site import CARD
from tokenyard.frontend.api.service import INLINE_BODY_BYTES
from tokenyard.protocol.generation import Sampling, Stopping


def request_for(site, call, *args, **fields):
    call(*args, **{"max_tokens": 1} | fields)
    return site.workers[0].requests[-1]


def prompt_for(site, *messages):
    return site.tokenizer.backend.decode(
        request_for(site, site.chat, messages).prompt.tokens, skip_special_tokens=False
    )


def test_every_setting_reaches_the_worker(shared_site):
    sampling = {"seed": 5, "temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.1, "logit_bias": {7: -100}}
    sampling |= {"presence_penalty": 0.5, "frequency_penalty": -0.5, "repetition_penalty": 1.1}
    others = {"max_tokens": 9, "min_tokens": 2, "stop_token_ids": [8], "cache_salt": "s", "logprobs": 3, "echo": True}
    request = request_for(shared_site, shared_site.complete, [11, 12], **sampling, **others)
    assert request.sampling == Sampling(**sampling)
    assert request.stopping == Stopping(9, 2, eos_tokens=frozenset([EOS]), stop_tokens=frozenset([8]))
    assert (request.prompt.tokens, request.prompt.salt) == ([11, 12], "s")
    assert (request.logprobs, request.prompt_logprobs) == (3, 3)


@pytest.mark.parametrize(
    ("fields", "plain"),
    [
        ({"top_k": -1}, {}),
        ({"top_k": 0}, {}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"temperature": 1e-30}, {"temperature": 0}),
    ],
)
def test_extreme_values_reach_the_worker_in_their_plain_form(shared_site, fields, plain):
    assert request_for(shared_site, shared_site.complete, seed=0, **fields).sampling == Sampling(**plain)


def test_siblings_share_a_seed_that_is_fresh_for_each_request(site, worker):
    for _ in range(2):
        site.complete(n=2, max_tokens=1)
    seeds = [request.sampling.seed for request in worker.requests]
    assert seeds[0] == seeds[1] != seeds[2] == seeds[3]
    assert [(request.sampling.choice, request.admitted) for request in worker.requests] == [(0, False), (1, True)] * 2


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_each_prompt_of_an_unseeded_request_has_a_seed_of_its_own(site, worker, path):
    body = {"prompt": ["Once", "Once", "Twice"], "n": 2, "max_tokens": 1}
    assert site.post(path, body).status == 200
    assert len({request.sampling.seed for request in worker.requests}) == 3
    assert len({(request.sampling.seed, request.sampling.choice) for request in worker.requests}) == 6
    assert site.post(path, body | {"seed": 7}).status == 200
    assert {request.sampling.seed for request in worker.requests[6:]} == {7}


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_a_salt_reaches_the_worker(site, worker, path):
    assert site.post(path, {"prompt": "Hi", "max_tokens": 1, "cache_salt": "alice"}).status == 200
    assert worker.requests[-1].prompt.salt == "alice"


def test_a_developer_message_reaches_the_prompt_in_its_place(shared_site):
    roles = {"system": "A1", "developer": "B2", "user": "C3"}
    prompt = prompt_for(shared_site, *({"role": role, "content": text} for role, text in roles.items()))
    assert prompt.startswith("<|im_start|>system\nA1\n\nB2<|im_end|>\n<|im_start|>user\nC3<|im_end|>")


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_content_in_parts_gives_the_same_prompt_as_a_string(shared_site, role):
    in_parts = prompt_for(shared_site, {"role": role, "content": [{"type": "text", "text": "hello"}]})
    assert in_parts == prompt_for(shared_site, {"role": role, "content": "hello"})
    assert f"{role}\nhello<|im_end|>" in in_parts


def test_other_streams_go_on_while_a_long_prompt_is_tokenized(empty_site, monkeypatch):
    site, encode = empty_site, empty_site.tokenizer.encode
    site.add_worker(replace(CARD, max_model_len=INLINE_BODY_BYTES))
    began, released = threading.Event(), threading.Event()

    def held_encode(*arguments):
        began.set()
        assert released.wait(30)
        return encode(*arguments)

    monkeypatch.setattr(site.tokenizer, "encode", held_encode)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(site.complete, " word" * (INLINE_BODY_BYTES // 4))
        assert began.wait(30)
        assert site.complete([11]).usage.completion_tokens == 16
        released.set()
        assert long.result().usage.prompt_tokens == INLINE_BODY_BYTES // 4
