"""Embedders and rerankers, held to sentence-transformers."""

import json

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize

from tests.worker.checkpoints import VOCAB_SIZE, ascii_tokenizer, edit_config, make_encoder
from tests.worker.requests import pooling_request
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import FinishReason
from tokenyard.worker.machine import usable_cores
from tokenyard.worker.pooling.engine import PoolingEngine
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.startup import start_engine

TEXTS = ["High water.", "x", "The tide comes in twice a day.", "Low water", "Rye bread, and butter."]


def start(folder, **settings):
    return start_engine(EngineSettings(str(folder), colocated_workers=usable_cores(), **settings), rendezvous=None)


def encode(engine, texts):
    engine.add(request := pooling_request(*(ascii_tokenizer().encode(text).ids for text in texts)))
    assert engine.validate(request) is None
    while not (deltas := engine.step()):
        pass
    return np.frombuffer(deltas[0].outputs, "<f4").reshape(len(texts), engine.card.dimensions)


def assert_like_sentence_transformers(folder):
    assert encode(start(folder), TEXTS) == pytest.approx(SentenceTransformer(str(folder)).encode(TEXTS), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "modes", "layers"),
    [
        ("bert", ["cls_token"], ["Normalize"]),
        ("bert", ["max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"], []),
        ("xlm-roberta", ["mean_tokens"], []),
        ("qwen3", ["lasttoken"], ["Normalize"]),
    ],
)
def test_pooling_and_normalisation_come_from_the_checkpoint(tmp_path, family, modes, layers):
    pooling = {f"pooling_mode_{mode}": True for mode in modes}
    assert_like_sentence_transformers(make_encoder(tmp_path, family, pooling, layers))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("roberta", {"hidden_size": 80, "num_attention_heads": 2}),
        ("camembert", {"hidden_size": 24}),
        ("bert", {"hidden_act": "relu"}),
        ("bert", {"is_decoder": True}),
        ("bert", {"hidden_size": 39, "num_attention_heads": 3, "intermediate_size": 37}),
        ("mpnet", {}),
    ],
)
def test_odd_widths_and_other_kinds_of_layer_match_the_library(tmp_path, family, fields):
    assert_like_sentence_transformers(make_encoder(tmp_path, family, **fields))


def test_an_input_gets_the_same_vector_in_any_batch(tmp_path):
    engine, texts = start(make_encoder(tmp_path)), ["tides " * 30 + "." * length for length in range(1, 6)]
    alone = np.concatenate([encode(engine, [text]) for text in texts])
    assert encode(engine, texts) == pytest.approx(alone, abs=1e-6)
    assert alone == pytest.approx(SentenceTransformer(str(tmp_path)).encode(texts), abs=1e-4)


def test_a_pipeline_with_a_dense_layer_loads_as_the_library_saves_it_today(tmp_path):
    model = SentenceTransformer(str(make_encoder(tmp_path / "old", pooling={"pooling_mode": ["mean", "cls"]})))
    SentenceTransformer(modules=[*model, Dense(128, 24), Normalize()]).save(
        str(tmp_path / "new"), create_model_card=False
    )
    assert_like_sentence_transformers(tmp_path / "new")


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "llama"])
def test_a_reranker_gives_the_logits_of_a_cross_encoder(tmp_path, family):
    folder = make_encoder(tmp_path, family, labels=1)
    expected = CrossEncoder(str(folder)).predict([("Tides", text) for text in TEXTS], activation_fn=lambda x: x)
    assert encode(start(folder), ["Tides" + text for text in TEXTS])[:, 0] == pytest.approx(expected, abs=1e-4)


def test_the_context_is_the_trained_length_unless_more_is_asked_for(tmp_path):
    folder = make_encoder(tmp_path, "xlm-roberta")
    engine = start(folder)
    assert engine.card.max_model_len == 255
    assert np.isfinite(encode(engine, ["x" * 255])).all()
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    assert [start(folder, max_model_len=asked).card.max_model_len for asked in (None, 200)] == [64, 200]
    with pytest.raises(SetupError, match="allows at most 255"):
        start(folder, max_model_len=256)


def test_an_exception_ends_only_the_request_that_causes_it(tmp_path):
    engine = start(make_encoder(tmp_path))
    requests = [pooling_request([5, 6]), pooling_request([5, VOCAB_SIZE], [5] * 256), pooling_request([7, 8])]
    for request in requests:
        engine.add(request)
    finishes = {delta.attempt: delta.finish for deltas in iter(engine.step, None) for delta in deltas}
    assert [finishes[request.attempt] for request in requests] == [
        FinishReason.STOP,
        FinishReason.ERROR,
        FinishReason.STOP,
    ]


def test_an_encoder_that_fails_on_everything_takes_the_worker_down(tmp_path):
    def lost_device(pooling_inputs):
        raise RuntimeError("The device is lost.")

    working = start(make_encoder(tmp_path))
    engine = PoolingEngine(working.card, working.limits, lost_device, skips_padding=False)
    engine.add(pooling_request([5]))
    with pytest.raises(RuntimeError, match="lost"):
        engine.step()


def test_a_request_that_would_crash_the_module_fails_validation(tmp_path):
    engine = start(make_encoder(tmp_path))
    assert "nothing" in engine.validate(pooling_request())
    assert "has 0 tokens" in engine.validate(pooling_request([5], []))
    assert "has 257 tokens" in engine.validate(pooling_request([5] * 257))
    assert f"id {VOCAB_SIZE}" in engine.validate(pooling_request([5, VOCAB_SIZE]))


@pytest.mark.parametrize(
    ("checkpoint", "complaint"),
    [
        ({"labels": 3}, "a classifier with 3 labels"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type 'relative_key'"),
        ({"layers": ["LSTM"]}, "has the modules Transformer, Pooling, LSTM"),
        ({"pooling": {"pooling_mode": "median"}}, "pooling_mode 'median'"),
        ({"pooling": {"include_prompt": False}}, "include_prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, checkpoint, complaint):
    with pytest.raises(SetupError, match=complaint):
        start(make_encoder(tmp_path, **checkpoint))


def test_a_module_that_fails_on_its_first_batch_is_refused(tmp_path):
    edit_config(make_encoder(tmp_path), pad_token_id=-1)
    with pytest.raises(SetupError, match="cannot be run on text: index out of range"):
        start(tmp_path)


def test_a_module_of_the_repositorys_own_is_not_taken_for_the_librarys(tmp_path):
    path = make_encoder(tmp_path) / "modules.json"
    first, pooling = json.loads(path.read_text())
    path.write_text(json.dumps([first | {"type": "custom_st.Transformer"}, pooling]))
    with pytest.raises(SetupError, match=r"custom_st\.Transformer"):
        start(tmp_path)
