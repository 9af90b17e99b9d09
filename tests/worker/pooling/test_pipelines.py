"""A request for embeddings or scores, through the frontend's code and a worker's, against sentence-transformers."""

import json
import shutil

import msgspec
import numpy as np
import pytest
import tokenizers
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize
from transformers import BertTokenizer

from tests.worker.checkpoints import edit_config, edit_tensors, make_encoder
from tests.worker.pooling.test_pooling import start
from tokenyard.frontend.api.pooling.embeddings import EmbeddingRequest
from tokenyard.frontend.api.pooling.rerank import RerankRequest
from tokenyard.frontend.inputs.model import load_any_model
from tokenyard.frontend.settings import ModelSettings
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import PoolingRequest

TEXTS = ["High water.", " Low WATER ", "It ends at [SEP], or not", "\u039f\u03a3"]
QUERY = "When is the Tide?"
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
PROMPTS = {"query": "Ask: ", "passage": "Tell: "}


def with_cased_wordpiece(folder):
    letters = [*map(chr, range(33, 127)), "\u03bf", "\u03c2", "\u03c3"]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    BertTokenizer({piece: token for token, piece in enumerate(pieces)}, do_lower_case=False).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An embedder and a reranker as the library saves them today, and the reranker as a bare classifier."""
    root = tmp_path_factory.mktemp("saved")
    modules = SentenceTransformer(str(with_cased_wordpiece(make_encoder(root / "pooled"))))
    SentenceTransformer(modules=[*modules, Dense(64, 24), Normalize()]).save(
        str(root / "embedder"), create_model_card=False
    )
    classifier = with_cased_wordpiece(make_encoder(root / "classifier", labels=1))
    CrossEncoder(str(classifier)).save(str(root / "reranker"), create_model_card=False)
    return root


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / name)


def serve(folder):
    """Gives a function from a request's shape and fields to its answer."""
    model, engine = load_any_model(ModelSettings("model", str(folder))), start(folder)

    def ask(shape, **fields):
        call = shape.decode(json.dumps(fields).encode())
        engine.add(PoolingRequest(1, pooling_inputs := call.pooling_inputs(model, engine.card)))
        [delta] = [delta for deltas in iter(engine.step, None) for delta in deltas]
        outputs = np.frombuffer(delta.outputs, "<f4").reshape(len(pooling_inputs), -1)
        return json.loads(msgspec.json.encode(call.answer(model, outputs, 0)))

    return ask


def embed(ask, **fields):
    return np.array([each["embedding"] for each in ask(EmbeddingRequest, input=TEXTS, truncate=True, **fields)["data"]])


def score(ask, **fields):
    ranked = ask(RerankRequest, query=QUERY, texts=TEXTS, truncate=True, **fields)
    return [each["score"] for each in sorted(ranked, key=lambda each: each["index"])]


def predict(folder, **options):
    return CrossEncoder(str(folder)).predict([(QUERY, text) for text in TEXTS], **options)


def close_to(expected):
    return pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        (MODEL, {}),
        (MODEL, {"prompts": PROMPTS, "default_prompt_name": "passage"}),
        (MODEL, {"truncate_dim": 10}),
        (TRANSFORMER, {"do_lower_case": True}),
        (TRANSFORMER, {"max_seq_length": 6}),
        (TRANSFORMER, {"max_seq_length": 99, "tokenizer_args": {"model_max_length": 6, "truncation_side": "left"}}),
        ("sentence_roberta_config.json", {"max_seq_length": 6}),
        ("tokenizer_config.json", {"model_max_length": 6, "truncation_side": "left"}),
    ],
)
def test_an_embedders_settings_mean_what_they_do_in_the_library(copy, caplog, file, settings):
    folder = copy("embedder")
    if "roberta" in file:
        (folder / TRANSFORMER).unlink()
    edit_config(folder, file, **settings)
    ours = embed(serve(folder))
    assert not caplog.messages
    assert ours == close_to(SentenceTransformer(str(folder)).encode(TEXTS))


def test_the_side_to_cut_may_come_from_the_tokenizers_own_file(copy):
    folder = copy("pooled")
    tokenizer = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(99, direction="left")
    tokenizer.save(path)
    edit_config(folder, TRANSFORMER, max_seq_length=6)
    assert embed(serve(folder)) == close_to(SentenceTransformer(str(folder)).encode(TEXTS))


def test_an_input_gets_the_vector_that_it_has_alone_when_the_library_would_pad_on_the_left(copy):
    edit_config(folder := copy("pooled"), "tokenizer_config.json", padding_side="left")
    assert embed(serve(folder)) == close_to(SentenceTransformer(str(folder)).encode(TEXTS, batch_size=1))


def test_a_request_may_name_a_prompt_or_skip_the_normalisation(copy):
    edit_config(folder := copy("embedder"), MODEL, prompts=PROMPTS, default_prompt_name="passage")
    ask, library = serve(folder), SentenceTransformer(str(folder))
    assert embed(ask, prompt_name="query") == close_to(library.encode(TEXTS, prompt_name="query"))
    unscaled = SentenceTransformer(modules=list(library)[:-1]).encode(TEXTS, prompt=PROMPTS["passage"])
    assert embed(ask, normalize=False) == close_to(unscaled)


def test_a_rerankers_prompts_go_before_the_query(copy):
    edit_config(folder := copy("reranker"), MODEL, prompts=PROMPTS, default_prompt_name="query")
    ask = serve(folder)
    assert score(ask) == close_to(predict(folder))
    assert score(ask, prompt_name="passage") == close_to(predict(folder, prompt_name="passage"))


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("classifier", "config.json", {}),
        ("classifier", "config.json", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("classifier", "config.json", {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}),
        ("classifier", "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}),  # no token types
        ("classifier", MODEL, {"prompts": PROMPTS, "default_prompt_name": "query"}),  # unread, with no modules.json
        ("reranker", MODEL, {"activation_fn": "torch.nn.modules.linear.Identity"}),
    ],
)
def test_a_rerankers_settings_mean_what_they_do_in_the_library(copy, name, file, settings):
    edit_config(folder := copy(name), file, **settings)
    ask = serve(folder)
    assert score(ask, use_activation=True) == close_to(predict(folder))
    assert score(ask) == close_to(predict(folder, activation_fn=torch.sigmoid))
    assert score(ask, use_activation=False) == score(ask, raw_scores=True)


def test_no_matrix_of_a_mixed_precision_encoder_is_rounded(copy):
    folder = copy("pooled")
    edit_tensors(folder, lambda tensors: {n: t if "layer." in n else t.bfloat16() for n, t in tensors.items()})
    assert embed(serve(folder)) == close_to(SentenceTransformer(str(folder)).encode(TEXTS))


def test_an_encoders_unread_tensors_are_named(copy, caplog):
    folder = copy("embedder")
    extra = {"projection.weight": torch.ones(2, 2), "embeddings.position_ids": torch.arange(4)}
    edit_tensors(folder, lambda tensors: tensors | extra)
    edit_config(folder, "2_Dense/config.json", bias=False)
    start(folder)
    assert "projection.weight" in caplog.text and "linear.bias" in caplog.text and "position_ids" not in caplog.text


def test_overwriting_or_emptying_its_weights_leaves_a_running_encoder_as_it_was(copy):
    ask = serve(folder := copy("embedder"))
    expected = embed(ask)
    for emptied in (False, True):
        for path in folder.rglob("*.safetensors"):
            path.write_bytes(bytes(0 if emptied else path.stat().st_size))
        assert (embed(ask) == expected).all()


@pytest.mark.parametrize(
    ("name", "file", "settings", "complaint"),
    [
        ("embedder", MODEL, {"model_type": "SparseEncoder"}, "model_type 'SparseEncoder'"),
        ("embedder", MODEL, {"model_type": "CrossEncoder"}, "Pooling, Dense, Normalize. Supported in a CrossEncoder"),
        ("embedder", MODEL, {"default_prompt_name": "lost"}, "default_prompt_name 'lost'"),
        ("embedder", TRANSFORMER, {"modality_config": {"message": {"method": "forward"}}}, "modality_config"),
        ("embedder", TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
        ("embedder", TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 4}}}, "processing_kwargs"),
        ("embedder", TRANSFORMER, {"config_args": {"num_hidden_layers": 1}}, "config_args .*num_hidden_layers"),
        ("embedder", TRANSFORMER, {"model_args": {"variant": "fp16"}}, "model_args .*variant"),
        ("embedder", TRANSFORMER, {"tokenizer_args": {"add_eos_token": True}}, "tokenizer_args .*add_eos_token"),
        ("embedder", "2_Dense/config.json", {"module_input_name": "token_embeddings"}, "work on token_embeddings"),
        ("embedder", "2_Dense/config.json", {"activation_function": "own.ReLU"}, "own.ReLU"),
        ("embedder", "3_Normalize/config.json", {"module_output_name": "spare"}, "work on spare"),
        ("reranker", MODEL, {"activation_fn": "torch.nn.Tanh"}, "activation torch.nn.Tanh"),
        ("classifier", "tokenizer_config.json", {"chat_template": "{{ messages }}"}, "has a chat template"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(copy, name, file, settings, complaint):
    edit_config(folder := copy(name), file, **settings)
    with pytest.raises(SetupError, match=complaint):
        serve(folder)


@pytest.mark.parametrize(("place", "path"), [(0, "0_Transformer"), (1, "../1_Pooling")])
def test_a_module_in_a_folder_that_is_not_read_is_refused_by_name(copy, place, path):
    folder = copy("embedder")
    modules = json.loads((folder / "modules.json").read_text())
    modules[place]["path"] = path
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config.json").unlink()
    with pytest.raises(SetupError, match=f"in {path}"):
        serve(folder)
