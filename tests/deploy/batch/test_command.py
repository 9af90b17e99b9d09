"""`tokenyard run-batch`, against a frontend with scripted workers, and with a server of its own."""

import collections
import signal
import subprocess

import pytest
from msgspec.structs import replace
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests.deploy.batch.files import completion, custom_ids, results, write
from tests.e2e.fleet import START_TIMEOUT_S, TOKENYARD, running
from tests.frontend.api import test_pooling
from tests.frontend.api.test_pooling import embedder, embedder_folder, reranker
from tests.frontend.site import CARD, MODEL, running_site
from tests.waiting import wait_until
from tokenyard.deploy.batch import client, runner
from tokenyard.deploy.batch.command import run_batch
from tokenyard.deploy.batch.options import BatchOptions
from tokenyard.frontend.core.errors import Unavailable
from tokenyard.frontend.settings import Access
from tokenyard.protocol.errors import SetupError

__all__ = ["embedder", "embedder_folder", "reranker"]


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.processes = []

    def of(self, requests):
        write(self.input, requests)
        return self

    def run(self, site, **flags):
        """Runs the command in this process, and returns the results."""
        files = {"input_file": str(self.input), "output_file": str(self.output)}
        run_batch(BatchOptions(**{"url": f"http://127.0.0.1:{site.port}"} | files | flags))
        return results(self.output)

    def start(self, site, *flags):
        command = [TOKENYARD, "run-batch", "-i", self.input, "-o", self.output, f"--url=http://127.0.0.1:{site.port}"]
        self.processes.append(subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True))
        return self.processes[-1]

    def written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0


@pytest.fixture
def batch(tmp_path):
    yield (batch := Batch(tmp_path))
    for process in batch.processes:
        with process:
            process.kill()


def statuses(lines):
    return [line["response"]["status_code"] for line in lines]


def received(worker):
    """How many times each request, by its number, has reached a worker."""
    return collections.Counter(request.prompt.tokens[0] - 1000 for request in worker.requests)


def test_half_an_emoji_gets_the_answer_that_the_server_gives_to_that_body(batch, model):
    request = completion(0, prompt="cut \ud83d, whole \U0001f980, spelt \\ud83d", echo=True, max_tokens=0)
    with running_site(model) as site:
        site.add_worker()
        (result,) = batch.of([request]).run(site)
    assert result["response"]["body"]["choices"][0]["text"] == "cut \ufffd, whole \U0001f980, spelt \\ud83d"


def test_every_route_is_answered_in_the_inputs_order_and_a_refusal_is_a_result(
    batch, model, embedder, reranker, capsys
):
    bodies = {
        "/v1/chat/completions": {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]},
        "/v1/completions": {"prompt": "x", "max_tokens": 1},
        "/v1/responses": {"input": "Hi"},
        "/v1/embeddings": {"model": "embedder", "input": "a"},
        "/v1/score": {"text_1": "a", "text_2": ["a a"]},
        "/v2/rerank": {"query": "a", "documents": ["a", "a a"]},
    }
    requests = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()] + [completion(0, n=0)]
    with running_site(model, embedder, reranker[0]) as site:
        site.add_worker(script=site.tokenizer.encode("High water is at noon"))
        site.add_worker(test_pooling.CARD, model="embedder")
        site.add_worker(replace(test_pooling.CARD, dimensions=1), model="reranker").encode = lambda each: [
            len(each.tokens)
        ]
        lines = batch.of(requests).run(site)
    assert (custom_ids(lines), statuses(lines)) == (custom_ids(requests), [200] * 6 + [400])
    chat, text, response, vectors, scores, ranking, refusal = (line["response"]["body"] for line in lines)
    assert ChatCompletion.model_validate(chat).choices[0].message.content == "High water is at noon"
    assert Completion.model_validate(text).choices[0].text == "High"
    assert response["output"][0]["content"][0]["text"] == "High water is at noon"
    assert CreateEmbeddingResponse.model_validate(vectors).data[0].embedding == [3, test_pooling.A, 12]
    assert (scores["data"][0]["score"], ranking["results"][0]["index"]) == (6, 1)
    assert [line["error"] for line in lines] == [None] * 6 + [refusal["error"]]
    assert refusal["error"]["param"] == "n"
    assert "is complete: 6 succeeded and 1 failed" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_run_that_is_stopped_carries_on_with_no_line_lost_or_done_twice(batch, site, worker, number):
    requests = [completion(each, max_tokens=3 if each in (2, 5, 20) else 1) for each in range(40)]
    worker.pause_at = 1  # which only the longer answers reach, until they are all that is open
    process = batch.of(requests).start(site, "--max-inflight=3")
    wait_until(lambda: batch.written() == 18 and 20 in received(worker))
    process.send_signal(number)
    said = process.communicate(timeout=30)[1]
    assert process.returncode != 0
    assert "0 of 40 done" in said
    assert number == signal.SIGKILL or "has 18 of the 40 results. Run the same command" in said
    kept = results(batch.output)
    with batch.output.open("a") as file:
        file.write(batch.output.read_text()[:90])
    worker.pause_at = None
    lines = batch.run(site)
    assert (custom_ids(lines), set(statuses(lines))) == (custom_ids(requests), {200})
    assert all(line in lines for line in kept)
    assert received(worker) == collections.Counter([*range(40), 2, 5, 20])
    assert batch.run(site, url="http://127.0.0.1:1") == lines  # a finished batch needs no server


def test_the_fleet_is_kept_full_as_it_grows_and_a_dead_worker_costs_no_line(batch, empty_site):
    small = replace(CARD, max_num_seqs=4)
    first = empty_site.add_worker(small, pause_at=0)
    process = batch.of(map(completion, range(50))).start(empty_site)
    wait_until(lambda: len(first.runs) == 8)
    second = empty_site.add_worker(small, pause_at=0)
    wait_until(lambda: len(first.runs) + len(second.runs) == 16)
    assert empty_site.metric("open_choices") == 16
    empty_site.kill(first)
    second.pause_at = None
    assert process.wait(30) == 0
    assert statuses(results(batch.output)) == [200] * 50


def test_a_server_that_is_loading_and_then_full_is_waited_for(batch, empty_site, monkeypatch):
    monkeypatch.setattr(Unavailable, "retry_after_s", 1)
    site = empty_site
    process = batch.of(map(completion, range(300))).start(site, "--max-inflight=100")
    wait_until(lambda: site.metric('refusals_total{status="503"}') >= 100)
    worker = site.add_worker(pause_at=0)
    worker.refusal = "The queue is full.", 0.1
    wait_until(lambda: site.metric('refusals_total{status="429"}'))
    assert batch.written() == 0
    worker.refusal = worker.pause_at = None
    assert process.wait(30) == 0
    assert statuses(results(batch.output)) == [200] * 300
    assert site.metric("requests_total") == 300


def test_a_server_that_stays_down_ends_the_run_and_fails_no_line(batch, empty_site, monkeypatch):
    monkeypatch.setattr(runner, "DOWN_TIMEOUT_S", 0.1)
    monkeypatch.setattr(client, "MAX_RETRY_AFTER_S", 0.01)
    with pytest.raises(SetupError, match=r"answered for 0\.1 s\. Service unavailable\. smol is still loading"):
        batch.of([completion(0)]).run(empty_site)
    assert batch.written() == 0


def test_what_would_fail_every_line_stops_the_run_before_any_is_sent(batch, model, monkeypatch):
    monkeypatch.delenv("TOKENYARD_URL", raising=False)
    with running_site(model, access=Access(api_keys=["right"])) as site:
        worker = site.add_worker()
        batch.of([completion(0), completion(1, model="typo")])
        for flags, words in [
            ({}, "asks for a key"),
            ({"api_key": ["right"]}, "'typo' is not served here. Ask for: smol"),
            ({"url": None}, "Give --model .* or --url"),
            ({"url": "0.0.0.0"}, "not a URL like"),
            ({"input_file": "https://example.com/in.jsonl"}, "Download it first"),
        ]:
            with pytest.raises(SetupError, match=words):
                batch.run(site, **flags)
        assert (worker.requests, batch.written()) == ([], 0)
        monkeypatch.setenv("TOKENYARD_URL", f"http://127.0.0.1:{site.port}")
        monkeypatch.setenv("TOKENYARD_API_KEY", "right")
        assert statuses(batch.of([completion(0)]).run(site, url=None)) == [200]


def test_a_running_server_has_no_use_for_the_flags_that_start_one(batch, site, caplog):
    batch.of([completion(0)]).run(site, model="other", max_num_seqs=2, log_level="debug")
    assert "these do not apply: --model, --max-num-seqs\n" in caplog.text


@pytest.mark.slow
def test_vllms_line_starts_a_server_that_neither_the_end_nor_a_kill_leaves_behind(batch, smollm2):
    requests = [completion(number, model=str(smollm2), max_tokens=20, ignore_eos=True) for number in range(200)]
    batch.of(requests)
    line = "run-batch", "-i", batch.input, "-o", batch.output, "--model", smollm2, "--engine=simulated"
    with running(*line, "--max-num-seqs=1", "--simulated-step-ms=50") as first:
        wait_until(lambda: batch.written() or first.process.poll() is not None, START_TIMEOUT_S)
        first.process.kill()
        wait_until(lambda: not first.processes())
    assert 0 < len(kept := results(batch.output)) < 200
    with running(*line) as second:
        assert second.process.wait(START_TIMEOUT_S) == 0
        wait_until(lambda: not second.processes())
    lines = results(batch.output)
    assert (custom_ids(lines), set(statuses(lines))) == (custom_ids(requests), {200})
    assert all(line in lines for line in kept)
