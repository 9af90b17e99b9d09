"""Load tests through the command, against scripted servers."""

import asyncio
import json
import math
import signal

import pytest

from tests.bench.process import bench_process
from tests.bench.server_double import chat_events, dying, healthy, overloaded, silent, streaming
from tests.waiting import until, wait_until
from tokenyard.bench.loadtest.sender import FAILURE_PAUSE_S
from tokenyard.protocol.errors import SetupError

SHORT = "--random-input-len 4 --random-output-len 2"


@pytest.fixture
def results(bench):
    return lambda arguments: json.loads(bench(f"{arguments} --json --save-detailed").stdout)


def test_requests_go_on_arriving_while_none_is_answered(serve, results):
    async def answer_once_all_have_come(request, body):
        await until(lambda: len(server.prompts) == 20)
        return await healthy(request, body)

    server = serve(answer_once_all_have_come)
    assert results(f"{server.url} --request-rate 200 --num-prompts 20 {SHORT}")["completed"] == 20
    assert {(len(body["prompt"]), body["max_tokens"]) for body in server.bodies[1:]} == {(4, 2)}


def test_a_wait_for_a_slot_counts_as_latency_and_is_not_blamed_on_the_client(serve, results):
    async def slowly(request, body):
        await asyncio.sleep(0.1)
        return await healthy(request, body)

    flags = "--request-rate 1000 --burstiness inf --max-concurrency 1 --num-prompts 3"
    [stage] = results(f"{serve(slowly).url} {flags} {SHORT}")["stages"]
    _, second, third = stage["records"]
    assert third["due_s"] == pytest.approx(0.002)
    assert stage["ttft_ms"]["max"] == pytest.approx(1000 * (third["arrivals_s"][0] - 0.002))
    assert second["ended_s"] + third["late_s"] < third["arrivals_s"][0]


def test_with_no_rate_each_request_is_due_when_a_slot_comes_free(serve, results):
    [stage] = results(f"{serve().url} --max-concurrency 3 --duration 0.3 {SHORT}")["stages"]
    records = stage["records"]
    assert max(sum(each["due_s"] <= one["due_s"] < each["ended_s"] for each in records) for one in records) == 3
    assert max(record["due_s"] for record in records) < 0.3


def test_broken_streams_are_counted_and_the_test_goes_on(serve, bench):
    async def fail_some(request, body):
        return await {2: dying, 4: overloaded, 5: overloaded}.get(len(server.prompts), healthy)(request, body)

    server = serve(fail_some)
    output = bench(f"{server.url} --max-concurrency 1 --num-prompts 10 {SHORT}")
    assert (output.exit_code, len(server.prompts)) == (1, 10)
    assert "At 1 at once, 2 failed: HTTP 503: Too busy\nAt 1 at once, 1 failed: the connection broke" in output.stdout
    assert "7 completed, 3 failed, 0 open" in output.stderr


def test_a_closed_loop_does_not_spin_on_a_server_that_refuses_at_once(serve, results):
    test = results(f"{serve(overloaded).url} --max-concurrency 2 --duration 0.3 {SHORT}")
    assert 2 <= test["failed"] <= 2 * math.ceil(0.3 / FAILURE_PAUSE_S)


def test_servers_take_turns_at_each_load_of_a_sweep_with_the_same_prompts(serve, results):
    first, second = serve(), serve()
    stages = results(f"{first.url} {second.url} --request-rate 500,inf --num-prompts 3 {SHORT}")["stages"]
    order = [(stage["load"]["request_rate"], stage["url"]) for stage in stages]
    assert order == [(500, first.url), (500, second.url), (None, first.url), (None, second.url)]
    assert set(first.prompts) == set(second.prompts)
    assert len(set(first.prompts)) == 6


def test_each_turn_of_a_chat_carries_the_real_answers_and_is_due_after_the_thinking(serve, results):
    server = serve(streaming(lambda _: chat_events(["Answer ", str(len(server.bodies) - 1)])))
    flags = "--turns 3 --think-time 0.05 --num-prompts 1 --random-prefix-len 6"
    [stage] = results(f"{server.url} {flags} {SHORT}")["stages"]
    first, second, third = (body["messages"] for body in server.bodies[1:])
    assert (third[:2], third[:4]) == (first, second)
    assert [message["role"] for message in third] == ["system", "user", "assistant", "user", "assistant", "user"]
    assert (third[2]["content"], third[4]["content"]) == ("Answer 1", "Answer 2")
    assert stage["records"][1]["due_s"] == pytest.approx(stage["records"][0]["ended_s"] + 0.05)
    assert [len(record["arrivals_s"]) for record in stage["records"]] == [2, 2, 2]


def test_a_failed_turn_ends_its_chat(serve, results):
    test = results(f"{serve(overloaded).url} --turns 3 --num-prompts 2")
    assert (test["completed"], test["failed"]) == (0, 2)


def test_a_trace_is_replayed_with_its_times_and_lengths(serve, results, tmp_path):
    lines = [{"timestamp": ms, "input_length": 600, "output_length": 3, "hash_ids": [0, ms + 1]} for ms in (0, 400)]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    server = serve()
    [stage] = results(f"{server.url} --trace {trace} --speed 4")["stages"]
    assert [(record["due_s"], record["output_tokens"]) for record in stage["records"]] == [(0, 3), (0.1, 3)]
    first, second = server.prompts
    assert (len(first), first[:512] == second[:512], first[512:] == second[512:]) == (600, True, False)


@pytest.mark.parametrize(
    "form", ["{} --goodput ttft:9e5 tpot:50", "--goodput ttft:9e5 tpot:50 {}", "{} --goodput ttft:9e5,tpot:50"]
)
def test_targets_may_be_written_as_for_vllm(serve, results, form):
    test = results(f"{form.format(serve().url)} --num-prompts 2 --random-output-len 1")
    assert (test["targets_ms"], test["stages"][0]["good_share"]) == ({"ttft": 9e5, "tpot": 50}, 1)


def test_json_goes_to_a_file_beside_the_tables_and_has_no_records_unless_asked(serve, bench, tmp_path):
    output = bench(f"{serve().url} --num-prompts 2 --result-filename {tmp_path}/out.json")
    [stage] = json.loads((tmp_path / "out.json").read_text())["stages"]
    assert (output.exit_code, stage["completed"], stage["records"]) == (0, 2, [])
    assert "Time to first token p99" in output.stdout


def test_an_interrupted_test_reports_what_it_has(serve):
    async def answer_only_two(request, body):
        return await (healthy if len(server.prompts) <= 2 else silent)(request, body)

    server = serve(answer_only_two)
    with bench_process(f"{server.url} --max-concurrency 1 --num-prompts 9 --json") as process:
        wait_until(lambda: len(server.prompts) == 3)
        process.send_signal(signal.SIGINT)
        test = json.loads(process.communicate(timeout=30)[0])
    assert (process.returncode, test["completed"], test["whole"]) == (1, 2, False)
    assert "interrupted" in test["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--request-rate 0", "--request-rate takes a number above 0, not '0'"),
        ("--request-rate 1,nan", "not 'nan'"),
        ("--request-rate ,", "not ','"),
        ("--max-concurrency 1.5", "takes a whole number above 0"),
        ("--duration 5", "would send without limit"),
        ("--max-concurrency 2 --clients 3", "3 clients cannot share"),
        ("--goodput itl:5", "NAME is ttft or tpot or e2el, not 'itl:5'"),
        ("--goodput ttft:5s", "--goodput ttft takes a number above 0, not '5s'"),
        ("--workload batch --request-rate 1", "does not go with --request-rate"),
        ("--trace t --turns 2", "--turns does not go with --trace"),
        ("--speed 2", "--speed needs --trace"),
        ("--trace missing.jsonl", "Cannot read missing.jsonl"),
        ("--num-prompts 1 --report missing/report.html", "Cannot write missing/report.html"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_sent(serve, bench, flags, message):
    server = serve()
    with pytest.raises(SetupError, match=message):
        bench(f"{server.url} {flags}")
    assert not server.bodies


@pytest.mark.parametrize(
    "flags",
    ["--duration nan", "--duration 0", "--think-time -1", "--random-range-ratio 2", "--timeout 0", "--top-p nan"],
)
def test_an_amount_out_of_range_is_refused(bench, flags):
    output = bench(f"127.0.0.1:1 {flags}")
    assert output.exit_code == 2
    assert "is not a number" in output.stderr
