"""What the command sends for the fixed workloads."""

import asyncio
import json
from collections import Counter

import pytest

from tests.bench.server_double import chat_events, healthy, openai_events, streaming
from tests.waiting import until
from tokenyard.bench.paragraphs import PARAGRAPHS


@pytest.mark.parametrize(
    ("workload", "clients", "requests", "prompt_tokens", "output_tokens"),
    [("single", 1, 8, 128, 128), ("batch", 32, 64, 128, 128), ("prefix", 8, 48, 1088, 32)],
)
def test_a_workload_has_its_shape(serve, bench, workload, clients, requests, prompt_tokens, output_tokens):
    all_clients, in_flight, crowds = asyncio.Barrier(clients), set(), []

    async def answer_in_waves(request, body):
        in_flight.add(id(body))
        crowds.append(len(in_flight))
        await all_clients.wait()
        in_flight.remove(id(body))
        return await healthy(request, body)

    server = serve(answer_in_waves)
    assert bench(f"{server.url} --workload {workload} --timeout 30").exit_code == 0
    assert max(crowds) == clients
    shapes = Counter((len(body["prompt"]), body["max_tokens"]) for body in server.bodies[1:])
    assert shapes == {(prompt_tokens, output_tokens): requests}


def test_prefix_prompts_share_four_prefixes_and_nothing_else(serve, bench):
    server = serve()
    bench(f"{server.url} --workload prefix --seed 1")
    assert len({prompt[:1024] for prompt in server.prompts}) == 4
    assert len({prompt[1024:] for prompt in server.prompts}) == 48


def test_long_prompts_keep_coming_while_mixed_streams_run_and_stay_out_of_their_figures(serve, bench):
    def long_prompts():
        return sum(len(prompt) == 1024 for prompt in server.prompts)

    async def stream_after_five_long_prompts(request, body):
        if body["max_tokens"] == 256:
            await until(lambda: long_prompts() >= 5)
        return await streaming(lambda tokens: openai_events(tokens, cached_tokens=1))(request, body)

    server = serve(stream_after_five_long_prompts)
    [result] = json.loads(bench(f"{server.url} --workload mixed --json").stdout)["results"]
    assert result["median"]["background_requests"] == long_prompts() >= 5
    assert result["median"]["cached_tokens"] == len(server.prompts) - long_prompts() == 8


def test_requests_are_greedy_streams_of_ordinary_token_ids(serve, bench):
    server = serve()
    bench(f"{server.url} --workload single")
    assert all(1000 <= token < 32_000 for prompt in server.prompts for token in prompt)
    assert server.bodies[-1] | {"prompt": ...} == {
        "model": "first",
        "prompt": ...,
        "max_tokens": 128,
        "ignore_eos": True,
        "temperature": 0,
        "top_p": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_rewrite_has_each_paragraph_corrected_in_a_chat_that_the_model_may_end(serve, bench):
    server = serve(streaming(lambda _: chat_events(["Done", "."], "stop")))
    assert bench(f"{server.url} --workload rewrite --runs 2 --seed 1").exit_code == 0
    chats = [body["messages"] for body in server.bodies[1:]]
    assert [user["content"].partition("\n\n")[2] for _, user in chats] == [*PARAGRAPHS, *PARAGRAPHS]
    assert len({system["content"] for system, _ in chats}) == len(chats), "a cache would answer the second run"
    assert {(body["ignore_eos"], body["temperature"]) for body in server.bodies[1:]} == {(False, 0)}


def test_flags_reach_the_server(serve, bench):
    server = serve(api_key="key", models=None)
    flags = "--model mine --api-key key --temperature 0.7 --top-p 0.9"
    assert bench(f"{server.url} --workload single {flags}").exit_code == 0
    assert {(body["model"], body["temperature"], body["top_p"]) for body in server.bodies} == {("mine", 0.7, 0.9)}


def test_the_key_may_come_from_the_servers_own_variable(serve, bench, monkeypatch):
    monkeypatch.setenv("TOKENYARD_API_KEY", "first second")
    assert bench(f"{serve(api_key='first').url} --workload single").exit_code == 0


def test_the_default_model_is_the_first_that_generates(serve, bench):
    server = serve(models=[{"id": "embedder", "skills": ["embed"]}, {"id": "writer", "skills": ["chat", "generate"]}])
    bench(f"{server.url} --workload single")
    assert {body["model"] for body in server.bodies} == {"writer"}


@pytest.mark.parametrize("form", ["http://{}/", "http://{}/v1", "http://{}/v1/", "{}"])
def test_a_url_may_take_any_usual_form(serve, bench, form):
    server = serve()
    assert bench(f"{form.format(server.url.removeprefix('http://'))} --workload single").exit_code == 0


def test_servers_take_turns_with_the_same_prompts_and_no_run_repeats_one(serve, bench):
    first, second = serve(), serve()
    runs = json.loads(bench(f"{first.url} {second.url} --workload single --runs 2 --json").stdout)["runs"]
    assert [run["url"] for run in runs] == [first.url, second.url] * 2
    assert first.prompts == second.prompts
    assert len(set(first.prompts)) == 16


def test_no_workload_repeats_the_prompts_of_another(serve, bench):
    server = serve()
    bench(server.url)
    assert len({prompt[:16] for prompt in server.prompts}) == 8 + 64 + 4


def test_prompts_are_fresh_unless_the_seed_is_given(serve, bench):
    first, fresh, repeated = serve(), serve(), serve()
    [run] = json.loads(bench(f"{first.url} --workload single --json").stdout)["runs"]
    bench(f"{fresh.url} --workload single")
    bench(f"{repeated.url} --workload single --seed {run['seed']}")
    assert set(first.prompts).isdisjoint(fresh.prompts)
    assert first.prompts == repeated.prompts
