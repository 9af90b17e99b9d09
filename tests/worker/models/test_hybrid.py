"""The families with gated delta layers: long contexts, and their checkpoints as they are published."""

import json

import pytest

from tests.worker.checkpoints import edit_config, edit_tensors, make_checkpoint
from tests.worker.models import test_layouts
from tests.worker.models.test_layouts import logprobs, start, warnings
from tests.worker.models.test_models import assert_like_transformers
from tests.worker.requests import answer, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.config_check import check_generator


@pytest.mark.parametrize(
    ("variant", "kernels"),
    [
        ("qwen3_5_text", "auto"),
        pytest.param("qwen3_5_moe_text", "auto", marks=pytest.mark.slow),
        pytest.param("qwen3_next", "auto", marks=pytest.mark.slow),
        pytest.param("qwen3_next", "torch", marks=pytest.mark.slow),
    ],
)
def test_logits_match_transformers_over_1500_tokens(tmp_path, make_engine, variant, kernels):
    folder = make_checkpoint(tmp_path, variant, max_position_embeddings=2048)
    engine = make_engine(folder, max_num_batched_tokens=333, kernels=kernels)
    assert_like_transformers(folder, engine, random_prompt(1500))


def test_a_text_config_may_come_with_the_tensors_of_the_multimodal_model(tmp_path, caplog):
    expected = logprobs(start(make_checkpoint(tmp_path, "qwen3_5")))
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text())["text_config"]))
    edit_tensors(tmp_path, lambda tensors: tensors | {"mtp.fc.weight": tensors["lm_head.weight"].clone()})
    assert logprobs(start(tmp_path)) == expected
    assert not warnings(caplog)


def test_qwen3_nexts_published_spelling_of_its_layers_and_rotary_embedding(tmp_path):
    config = json.loads((make_checkpoint(tmp_path, "qwen3_next") / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {"full_attention_interval": 2, "rope_theta": 500, "partial_rotary_factor": 0.5}
    config |= {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    test_layouts.assert_like_transformers(tmp_path)


def test_key_heads_that_ranks_cannot_divide_are_refused_from_the_config(tmp_path):
    edit_config(tmp_path, model_type="qwen3_5", text_config={"num_attention_heads": 24, "num_key_value_heads": 4})
    check_generator(EngineSettings(str(tmp_path)), ranks=8)
    with pytest.raises(SetupError, match="16 key heads of linear attention cannot be divided evenly among 12 ranks"):
        check_generator(EngineSettings(str(tmp_path)), ranks=12)


@pytest.mark.parametrize(
    ("key", "usual", "other"), [("output_gate_type", "swish", "sigmoid"), ("attn_output_gate", True, False)]
)
def test_a_gate_that_transformers_would_ignore_is_refused(tmp_path, key, usual, other):
    edit_config(tmp_path, model_type="qwen3_5", text_config={key: usual})
    check_generator(EngineSettings(str(tmp_path)), ranks=1)
    edit_config(tmp_path, text_config={key: other})
    with pytest.raises(SetupError, match=f"has the {key} {other!r}"):
        check_generator(EngineSettings(str(tmp_path)), ranks=1)


@pytest.mark.parametrize("drafts", [0, 5])
def test_the_next_turn_resumes_within_the_last_answer_with_the_same_bits(tmp_path, make_engine, drafts):
    """The biases make the answer repeat itself, so that some drafts are accepted and some are rolled back."""
    folder, prompt = make_checkpoint(tmp_path, "qwen3_5_text"), random_prompt(40)
    engine, fresh = make_engine(folder, speculate=drafts), make_engine(folder, speculate=0)
    deltas = run_one(engine, request(prompt, 130, Sampling(seed=1, temperature=4, logit_bias={5: 100, 6: 94})))
    assert (len(deltas) < 130) == bool(drafts)
    next_turn = request([*prompt, *tokens_of(deltas), 7, 8, 9], 8, logprobs=3)
    resumed = run_one(engine, next_turn)
    assert resumed[0].prompt.cached_tokens == 128
    assert answer(resumed) == answer(run_one(fresh, next_turn))
