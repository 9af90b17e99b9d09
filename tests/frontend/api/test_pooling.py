"""Embeddings and reranking. A scripted worker's vector is the input's length, its second token and 12."""

import base64
import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import snapshot_download
from msgspec.structs import replace
from transformers import AutoTokenizer

from tests.frontend.site import MODEL, read, running_site
from tests.waiting import wait_until
from tokenyard.frontend.core.errors import InvalidRequest
from tokenyard.frontend.core.prompts import MAX_TEXT_CHARS
from tokenyard.frontend.inputs.model import load_any_model
from tokenyard.frontend.inputs.pooling import MAX_BATCH_INPUTS, TextOptions, Truncator
from tokenyard.frontend.settings import ModelSettings
from tokenyard.frontend.text.tokenizer import Tokenizer
from tokenyard.protocol.model import ModelCard

CARD = ModelCard("encoder", 16, vocab_size=30_522, max_model_len=16, shares_blocks=False, dimensions=3)
CLS, SEP, A = 101, 102, 1037
VERBATIM = {"add_special_tokens": False}
DOCUMENTS = ["a", "a a a", "a a"]
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def embedder_folder():
    return snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json"])


@pytest.fixture(scope="module")
def embedder(embedder_folder):
    return load_any_model(ModelSettings("embedder", embedder_folder))


@pytest.fixture(scope="module")
def reranker():
    folder = snapshot_download("cross-encoder/ms-marco-MiniLM-L6-v2", allow_patterns=["*.json"])
    return load_any_model(ModelSettings("reranker", folder)), Path(folder)


@pytest.fixture
def site(model, embedder, reranker):
    with running_site(model, embedder, reranker[0]) as site:
        site.add_worker(CARD, model="embedder")
        site.add_worker(replace(CARD, dimensions=1), model="reranker").encode = lambda each: [len(each.tokens) - 6]
        yield site


def vectors(reply):
    return [each["embedding"] for each in reply.json["data"]]


def test_inputs_come_as_text_or_ids_and_vectors_as_floats_or_base64(site):
    answer = site.openai.embeddings.create(model="embedder", input=["a a", "a"])  # the SDK asks for base64
    assert [(each.index, each.embedding) for each in answer.data] == [(0, [4, A, 12]), (1, [3, A, 12])]
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("embedder", 7, 7)
    assert vectors(site.post("/v1/embeddings", {"input": "a"})) == [[3, A, 12]]
    assert vectors(site.post("/v1/embeddings", {"input": [CLS, 8, SEP]})) == [[3, 8, 12]]
    assert vectors(site.post("/v1/embeddings", {"input": [[7, 8, 9], [7, 9]]} | VERBATIM)) == [[3, 8, 12], [2, 9, 12]]
    assert site.post("/embedding", {"content": "a"}).json == [{"index": 0, "embedding": [[3, A, 12]]}]


def test_fewer_dimensions_have_unit_length(site):
    assert vectors(site.post("/v1/embeddings", {"input": [CLS, 4, SEP], "dimensions": 2})) == [
        pytest.approx([0.6, 0.8])
    ]


def test_long_input_is_cut_only_on_request_and_keeps_its_special_tokens(site):
    body = {"input": ["a", "a " * 100_000]}
    error = site.post("/v1/embeddings", body).json["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")
    for asked, length in [
        ({"truncate": True}, 16),
        ({"truncate_prompt_tokens": -1}, 16),
        ({"truncate_prompt_tokens": 5}, 5),
    ]:
        assert site.post("/v1/embeddings", body | asked).status == 200
        assert site.workers[0].requests[-1].pooling_inputs[-1].tokens == [CLS, *[A] * (length - 2), SEP]


def test_text_after_a_long_run_that_makes_no_tokens_is_kept_up_to_the_limit_on_any_text(site):
    error = site.post("/v1/embeddings", {"input": " " * MAX_TEXT_CHARS + "a"}).json["error"]
    assert (error["param"], str(MAX_TEXT_CHARS) in error["message"]) == ("input[0]", True)
    assert site.post("/v1/embeddings", {"input": " " * 20_000 + "a a"}).status == 200
    assert site.workers[0].requests[-1].pooling_inputs[-1].tokens == [CLS, A, A, SEP]


def sent(site, body, path="/v1/embeddings"):
    """The last `PoolingInput` that a request sends to its worker."""
    assert site.post(path, body).status == 200
    return site.workers["rerank" in path].requests[-1].pooling_inputs[-1]


def test_ids_without_the_models_frame_are_refused_unless_the_request_says_what_they_are(site):
    for ids in ([15339, 1917], [CLS, A], [A, SEP]):
        error = site.post("/v1/embeddings", {"input": [ids]}).json["error"]
        assert error["param"] == "input[0]"
        assert all(words in error["message"] for words in ("LangChain", "[CLS] ... [SEP]", "add_special_tokens"))
    assert sent(site, {"input": [A, A]} | VERBATIM).tokens == [A, A]
    for ids in ([A], [CLS, A], [CLS, A, SEP]):
        assert sent(site, {"input": ids, "add_special_tokens": True}).tokens == [CLS, A, SEP]


def test_ids_that_are_cut_keep_their_frame(site):
    assert sent(site, {"input": [CLS, 5, 6, 7, SEP], "truncate_prompt_tokens": 4}).tokens == [CLS, 5, 6, SEP]


@pytest.mark.parametrize("template", ["$A <|endoftext|>", "$A"], ids=["only an end", "no frame"])
def test_openais_ids_are_refused_by_a_model_with_little_or_no_frame(model, embedder, template):
    backend = tokenizers.Tokenizer.from_str(model.tokenizer.backend.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=[("<|endoftext|>", 0)])
    truncator = Truncator(dataclasses.replace(embedder, tokenizer=Tokenizer(backend)), CARD, TextOptions())
    own = backend.encode("The quick brown fox jumps over the lazy dog.").ids
    assert truncator.ids(own, "input", None if own[-1] == 0 else False).tokens == own
    with pytest.raises(InvalidRequest, match="LangChain"):
        truncator.ids([791, 4062, 14198, 39935, 35308, 927, 279, 16053, 5679, 13], "input", None)


def test_text_may_go_without_its_frame_or_be_cut_at_its_start(site):
    assert sent(site, {"input": "a a"} | VERBATIM).tokens == [A, A]
    for side in ({"truncation_side": "left"}, {"truncation_direction": "Left"}):
        body = {"input": "b " * 10_000 + "a a", "truncate_prompt_tokens": 4}
        assert sent(site, body | side).tokens == [CLS, A, A, SEP]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"normalize": False}, [3, 4, 12]),
        ({"use_activation": False, "dimensions": 2}, [3, 4]),
        ({"embd_normalize": -1}, [3, 4, 12]),
        ({"normalize": True}, [3 / 13, 4 / 13, 12 / 13]),
        ({"use_activation": True, "embd_normalize": 2}, [3 / 13, 4 / 13, 12 / 13]),
        ({"embd_normalize": 0}, [8190, 10920, 32760]),
        ({"embd_normalize": 1}, [3 / 19, 4 / 19, 12 / 19]),
        ({"embd_normalize": 500}, [1 / 4, 1 / 3, 1]),
    ],
)
def test_a_vector_has_the_norm_that_is_asked_for(site, asked, expected):
    assert vectors(site.post("/v1/embeddings", {"input": [CLS, 4, SEP]} | asked)) == [pytest.approx(expected)]
    assert site.workers[0].requests[-1].pooling_inputs[0].skips_normalize == (expected[0] == 3)
    assert site.post("/embedding", {"content": [CLS, 4, SEP]} | asked).json[0]["embedding"] == [pytest.approx(expected)]


def test_base64_has_the_type_and_byte_order_that_are_asked_for(site):
    body = {"input": "a", "encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    [encoded] = vectors(site.post("/v1/embeddings", body))
    assert np.frombuffer(base64.b64decode(encoded), ">f2").tolist() == [3, A, 12]


def test_a_query_and_its_documents_may_each_have_a_limit(site):
    body = {"query": "a a b", "documents": ["a " + "b " * 30], "max_tokens_per_query": 2, "max_tokens_per_doc": 1}
    assert sent(site, body, "/v1/rerank").tokens == [CLS, A, A, SEP, A, SEP]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_pair_is_framed_and_cut_as_its_tokenizer_would(reranker, side):
    model, folder = reranker
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.enable_truncation(CARD.max_model_len, direction=side)
    truncator = Truncator(model, CARD, TextOptions(truncate=True, truncation_side=side))
    for query_words, document_words in itertools.product(range(1, 21), repeat=2):
        query, document = (" ".join(map(str, range(words))) for words in (query_words, document_words))
        pooling_input = truncator.pair(truncator.query(query, "query"), document, "documents")
        expected = reference.encode(query, document)
        assert (pooling_input.tokens, pooling_input.second_segment) == (expected.ids, expected.type_ids.index(1))


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/v1/reranking", "/rerank", "/reranking"])
def test_documents_are_ranked_in_jinas_shape(site, path):
    body = {"query": "a", "documents": [{"text": "a"}, *DOCUMENTS[1:]], "top_n": 2, "request_id": "mine"}
    results = [
        {"index": 1, "relevance_score": pytest.approx(0.7310586), "document": {"text": "a a a"}},
        {"index": 2, "relevance_score": 0.5, "document": {"text": "a a"}},
    ]
    usage = {"prompt_tokens": 18, "total_tokens": 18}
    expected = {"model": "reranker", "object": "list", "usage": usage, "results": results, "data": results}
    assert site.post(path, body).json == expected | {"id": "rerank-mine"}


def test_one_document_may_come_bare_and_need_not_be_sent_back(site):
    answer = site.post("/v2/rerank", {"query": "a", "documents": "a a", "return_documents": False}).json
    assert answer["results"] == [{"index": 0, "relevance_score": 0.5}]


def scores(site, **body):
    return [each["score"] for each in site.post("/v1/score", body).json["data"]]


@pytest.mark.parametrize("path", ["/v1/score", "/score"])
def test_pairs_are_scored_in_their_order_under_each_of_vllms_names(site, path):
    for queries, documents in [
        ("text_1", "text_2"),
        ("queries", "documents"),
        ("queries", "items"),
        ("data_1", "data_2"),
    ]:
        answer = site.post(path, {queries: "a", documents: DOCUMENTS}).json
        assert answer.pop("id").startswith("score-") and isinstance(answer.pop("created"), int)
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate([-1, 1, 0])]
        usage = {"prompt_tokens": 18, "total_tokens": 18}
        assert answer == {"object": "list", "model": "reranker", "data": data, "usage": usage}


def test_each_document_may_have_a_query_of_its_own(site):
    assert scores(site, queries=["a", "a a a"], documents=["a", "a a"]) == [-1, 2]
    assert scores(site, queries="a a a", documents="a a a", max_tokens_per_query=1, max_tokens_per_doc=2) == [0]


def test_a_score_has_the_checkpoints_activation_unless_that_is_turned_off(reranker):
    model = dataclasses.replace(reranker[0], pipeline=replace(reranker[0].pipeline, applies_sigmoid=True))
    with running_site(model) as site:
        site.add_worker(replace(CARD, dimensions=1), model="reranker").encode = lambda _: [0]
        assert [scores(site, text_1="a", text_2="a", use_activation=on) for on in (None, False)] == [[0.5], [0]]


def test_an_embedder_scores_by_the_cosine_and_is_the_default_where_there_is_no_reranker(embedder):
    with running_site(embedder) as site:
        by_length = {3: [2, 0, 0], 4: [3, 4, 0], 5: [0, -1, 0]}
        site.add_worker(CARD, model="embedder").encode = lambda each: by_length[len(each.tokens)]
        assert scores(site, queries="a", documents=DOCUMENTS) == pytest.approx([1, 0, 0.6])
        assert scores(site, queries=["a", "a a"], documents=["a a", "a a a"]) == pytest.approx([0.6, -0.8])
        assert scores(site, queries="a", documents="a a a", max_tokens_per_doc=2) == pytest.approx([0.6])


@pytest.mark.parametrize("asked", [{}, {"add_generation_prompt": True}, {"continue_final_message": True}])
def test_messages_are_embedded_as_transformers_would_render_them(embedder, model, smollm2, asked):
    messages = [{"role": "system", "content": "Find tides"}, {"role": "user", "content": "High water"}]
    expected = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(messages, **asked)["input_ids"]
    pipeline = replace(embedder.pipeline, default_prompt="query: ")
    chatting = dataclasses.replace(
        embedder, tokenizer=model.tokenizer, chat_template=model.chat_template, pipeline=pipeline
    )
    with running_site(chatting) as site:
        site.add_worker(replace(CARD, max_model_len=64), model="embedder")
        assert sent(site, {"messages": messages} | asked).tokens == expected
        assert sent(site, {"messages": messages, "truncate_prompt_tokens": 5} | asked).tokens == expected[:5]


def test_an_embedder_takes_a_template_and_its_variables_and_frames_a_chat_on_request(embedder_folder, tmp_path):
    (tmp_path / "template").write_text("{% for each in messages %}{{ each.content }} {% endfor %}{{ ending }}")
    template, defaults = str(tmp_path / "template"), {"ending": "a a"}
    settings = ModelSettings("embedder", embedder_folder, chat_template=template, template_variables=defaults)
    with running_site(load_any_model(settings)) as site:
        site.add_worker(CARD, model="embedder")
        body = {"messages": CHAT, "chat_template_kwargs": {"ending": "a"}}
        assert (sent(site, body).tokens, sent(site, {"messages": CHAT}).tokens) == ([A, A], [A, A, A])
        assert sent(site, body | {"add_special_tokens": True}).tokens == [CLS, A, A, SEP]
        several = site.post("/v1/embeddings", {"messages": [CHAT * 3, CHAT * 2]})
        assert vectors(several) == [[5, A, 12], [4, A, 12]]


def test_texts_are_ranked_in_teis_shape(site):
    answer = site.post("/rerank", {"query": "a", "texts": DOCUMENTS, "raw_scores": True, "return_text": True}).json
    assert answer == [{"index": n, "score": score, "text": DOCUMENTS[n]} for n, score in [(1, 1), (2, 0), (0, -1)]]


def test_bad_requests_are_refused_by_field(site):
    for path, body, status, param, words in [
        ("/v1/embeddings", {"input": []}, 400, "input", "length >= 1"),
        ("/v1/embeddings", {"input": [[]]}, 400, "input[0]", "no tokens"),
        ("/v1/embeddings", {"input": ["a", 1]}, 400, "input", "only strings"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "input", "2048"),
        ("/v1/embeddings", {"input": [[100_000]]}, 400, "input", "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, 400, "dimensions", ">= 1"),
        ("/v1/embeddings", {"input": "a", "dimensions": 4}, 400, "dimensions", "has 3"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, 400, "truncate_prompt_tokens", "no room"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "model", f"{MODEL}, embedder, reranker"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, 400, "model", "Ask for: embedder"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "model": MODEL}, 400, "model", "cannot rerank"),
        ("/v1/rerank", {"query": "a", "documents": []}, 400, "documents", "length >= 1"),
        ("/v1/rerank", {"query": "a"}, 400, "documents", "`texts`"),
        ("/v1/rerank", {"query": "a", "documents": ["a " * 20]}, 400, "documents[0]", "`truncate`"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, 400, "prompt_name", "no such prompt"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "fp8_e4m3"}, 400, "embed_dtype", "fp8_e4m3"),
        ("/v1/embeddings", {"input": "a", "normalize": True, "embd_normalize": 1}, 400, "normalize", "disagree"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, 400, "input_type", "does not support"),
        ("/v1/embeddings", {"input": "a", "truncate_dim": 8}, 400, "truncate_dim", "does not support"),
        ("/embedding", {"content": "a", "messages": []}, 400, "messages", "does not support"),
        ("/v1/rerank", {"query": "a", "texts": ["a"], "instruction": "b"}, 400, "instruction", "does not support"),
        ("/v1/embeddings", {}, 400, "input", "either `input` or `messages`"),
        ("/v1/embeddings", {"input": "a", "messages": CHAT}, 400, "input", "either `input` or `messages`"),
        ("/v1/embeddings", {"messages": [CHAT, *CHAT]}, 400, "messages", "only lists"),
        ("/v1/embeddings", {"input": "a", "padding": "max_length"}, 400, "padding", "do_not_pad"),
        ("/v1/embeddings", {"messages": CHAT}, 400, "messages", "no chat template"),
        ("/v1/embeddings", {"input": "a", "add_generation_prompt": True}, 400, "add_generation_prompt", "`messages`"),
        ("/v1/embeddings", {"input": "a", "priority": "high"}, 400, "priority", "int"),
        ("/v1/score", {"text_1": "a"}, 400, "documents", "`text_2`"),
        ("/v1/score", {"text_1": "a", "queries": "a", "text_2": "a"}, 400, "queries", "exactly one"),
        ("/v1/score", {"text_1": ["a", "a"], "text_2": DOCUMENTS}, 400, "text_1", "one for each"),
        ("/v1/score", {"text_1": "a", "text_2": ["a", "a " * 20]}, 400, "text_2[1]", "`truncate`"),
        ("/v1/score", {"text_1": "a", "text_2": "a", "model": MODEL}, 400, "model", "Ask for: reranker"),
        ("/v1/score", {"text_1": "a", "text_2": "a", "instruction": "b"}, 400, "instruction", "does not support"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, 400, "model", f"Ask for: {MODEL}"),
    ]:
        reply = site.post(path, body)
        assert (reply.status, reply.json["error"]["param"]) == (status, param), body
        assert words in reply.json["error"]["message"]
    assert not any(worker.requests for worker in site.workers)


def test_a_large_request_outlives_its_worker_and_keeps_its_order(site):
    doomed, inputs = site.workers[0], [[1, n, *[1] * (n % 7)] for n in range(3 * MAX_BATCH_INPUTS)]
    doomed.pause_at = 0
    connection = site.send("POST", "/v1/embeddings", {"input": inputs} | VERBATIM)
    wait_until(lambda: len(doomed.runs) == 3)
    site.add_worker(CARD, model="embedder")
    site.kill(doomed)
    assert vectors(read(connection)) == [[len(each), each[1], 12] for each in inputs]
    assert site.metric("resumptions_total") == 3


def test_a_client_that_leaves_takes_its_work_with_it(site):
    worker = site.workers[0]
    worker.pause_at = 0
    connection = site.send("POST", "/v1/embeddings", {"input": "a"})
    wait_until(lambda: worker.runs)
    connection.close()
    wait_until(lambda: not worker.runs)


def test_a_full_queue_is_a_429(site):
    site.workers[0].refusal = "The queue is full.", 2.5
    reply = site.post("/v1/embeddings", {"input": "a"})
    assert (reply.status, reply.headers["retry-after"]) == (429, "3")


def test_a_request_id_reaches_a_pooling_worker(site):
    site.post("/v1/embeddings", {"input": "a"}, {"X-Request-Id": "trace-1"})
    assert site.workers[0].requests[0].request_id == "trace-1"
