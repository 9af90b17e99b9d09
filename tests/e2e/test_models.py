"""A chat model, an embedder, a reranker and a code completer behind one endpoint."""

import json
import os
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tokenizers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.conftest import SMOLLM2
from tests.e2e.fleet import serving
from tests.waiting import wait_until
from tests.worker.checkpoints import make_checkpoint, reference_greedy, reference_model

pytestmark = pytest.mark.slow

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FIM = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
TEXTS = ["The tide comes in twice a day.", "Rye bread", "Les marées d'été 🦀", "High water at noon. " * 80]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """A code completion model, which runs on the transformers backend."""
    folder = make_checkpoint(tmp_path_factory.mktemp("coder"), "gemma", vocab_size=101, tie_word_embeddings=False)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(FIM)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def server(coder, tmp_path_factory):
    models = {"chat": SMOLLM2, "embedder": EMBEDDER, "reranker": RERANKER, "coder": coder}
    config = tmp_path_factory.mktemp("config") / "models.toml"
    config.write_text("".join(f"[[models]]\nname = '{name}'\nmodel = '{model}'\n" for name, model in models.items()))
    with serving("--config", config, "--device", "cpu") as server:
        yield server


def post(server, path, **body):
    with urllib.request.urlopen(server.url + path, json.dumps(body).encode(), timeout=300) as response:
        return json.load(response)


def embed(server, texts):
    answer = server.client.embeddings.create(model="embedder", input=texts, extra_body={"truncate": True})
    return np.array([each.embedding for each in answer.data])


def worker_of(server, model):
    return next(worker for worker in server.workers() if worker["model"] == model)


def test_the_chat_model_answers_beside_the_others(server):
    assert [model.id for model in server.client.models.list()] == ["chat", "embedder", "reranker", "coder"]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = post(server, "/v1/chat/completions", messages=messages, max_tokens=12, temperature=0)
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert "the native path" in server.log and "the transformers path, for the model_type 'gemma'" in server.log


def test_embeddings_match_sentence_transformers(server):
    assert embed(server, TEXTS) == pytest.approx(SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS), abs=1e-4)


def test_scores_match_sentence_transformers(server):
    query, texts = "When is high water?", [*TEXTS, "Low water. " * 300]
    expected = CrossEncoder(RERANKER, device="cpu").predict([(query, text) for text in texts])
    ranked = post(server, "/rerank", query=query, texts=texts, raw_scores=True, truncate=True)
    assert [each["index"] for each in ranked] == np.argsort(-expected).tolist()
    assert [each["score"] for each in ranked] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)


def test_infill_gives_transformers_greedy_tokens_under_a_grammar_or_not(server, coder):
    body = {"input_prefix": "a = ", "input_suffix": "; b", "n_predict": 8, "temperature": 0}
    answer = post(server, "/infill", **body, ignore_eos=True, return_tokens=True)
    prompt = tokenizers.Tokenizer.from_file(str(coder / "tokenizer.json")).encode("{}a = {}; b{}".format(*FIM)).ids
    model = reference_model(coder)
    assert answer["tokens"] == reference_greedy(model, [model.config.bos_token_id, *prompt], 8)  # as a Gemma needs
    assert post(server, "/infill", **body, grammar='root ::= "12" | "34"')["content"] in ("12", "34")


def test_the_largest_request_takes_little_memory_and_outlives_its_worker(server):
    texts = [f"Tide number {n} is {'very ' * (n % 9)}high." for n in range(2048)]
    worker, sample = worker_of(server, "embedder"), embed(server, texts[::100])
    processes = [psutil.Process(worker["pid"]), *server.children("frontend")]
    before, peaks = (np.array([each.memory_info().rss for each in processes]) for _ in range(2))

    def half_done():
        np.maximum(peaks, [each.memory_info().rss for each in processes], out=peaks)
        return worker_of(server, "embedder")["waiting"] in range(2, 17)

    with ThreadPoolExecutor() as threads:
        pending = threads.submit(embed, server, texts)
        wait_until(lambda: worker_of(server, "embedder")["waiting"] > 17, 120)
        wait_until(half_done, 120)
        os.kill(worker["pid"], signal.SIGKILL)
        assert pending.result()[::100] == pytest.approx(sample, abs=1e-4)
    assert (peaks - before < 100 << 20).all()
