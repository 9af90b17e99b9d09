"""A checkpoint whose text model is nested in a multimodal config serves text, in every component."""

import pytest
from transformers import AutoConfig

from tests.worker.checkpoints import VOCAB_SIZE, edit_config, edit_tensors, make_checkpoint
from tests.worker.models.test_layouts import assert_like_transformers, warnings, without
from tests.worker.requests import request, run_one, tokens_of
from tokenyard.frontend.inputs.model import load_model
from tokenyard.protocol.tokenizer import read_tokenizer
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.startup import start_engine


def simulate(folder, **settings):
    return start_engine(EngineSettings(str(folder), "simulated", **settings), None)


@pytest.mark.parametrize("variant", ["gemma4", "qwen3_5"])
def test_the_simulated_engine_takes_the_text_models_sizes(tmp_path, variant):
    engine = simulate(make_checkpoint(tmp_path, variant))
    assert (engine.card.vocab_size, engine.card.max_model_len) == (VOCAB_SIZE, 256)
    assert len(tokens_of(run_one(engine, request([5, 6], 3)))) == 3
    assert simulate(tmp_path, hf_overrides={"text_config": {"max_position_embeddings": 77}}).card.max_model_len == 77


def test_it_knows_the_sizes_that_gemma3_leaves_to_transformers(tmp_path):
    edit_config(tmp_path, model_type="gemma3", text_config={"model_type": "gemma3_text", "hidden_size": 2560})
    card, expected = simulate(tmp_path).card, AutoConfig.from_pretrained(tmp_path).text_config
    assert (card.vocab_size, card.max_model_len) == (expected.vocab_size, expected.max_position_embeddings)


def test_the_frontend_takes_the_text_models_bos_and_eos(tmp_path):
    edit_config(make_checkpoint(tmp_path, "mistral3"), "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    (tmp_path / "generation_config.json").unlink()
    assert read_tokenizer(tmp_path)[1] == {"bos_token": "<|start|>", "eos_token": "<|end|>"}
    assert load_model("nested", tmp_path).eos_tokens == {2}


def test_an_outer_config_that_ties_by_default_yields_to_a_stored_head(tmp_path, caplog):
    edit_config(make_checkpoint(tmp_path, "mistral3"), tie_word_embeddings=True)
    assert_like_transformers(tmp_path)
    assert not warnings(caplog)
    edit_tensors(tmp_path, lambda tensors: without(tensors, "language_model.lm_head.weight"))
    assert_like_transformers(tmp_path)
