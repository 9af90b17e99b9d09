import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.worker.checkpoints import (
    MULTIMODAL_VARIANTS,
    VARIANTS,
    edit_config,
    make_checkpoint,
    reference_choices,
    reference_logits,
    reference_model,
)
from tests.worker.requests import random_prompt, request, run_one, tokens_of
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.models.config import model_config
from tokenyard.worker.models.hf_config import read_hf_config
from tokenyard.worker.runner.native_backend import NativeBackend


def assert_like_transformers(folder, engine, prompt):
    """Compares every logit of the prompt, in the chunks that the engine cuts it into, and then its greedy tokens."""
    logits, forward = [], NativeBackend.forward

    def forward_and_keep_logits(backend, step, batch):
        row_ends = forward(backend, step, batch)
        logits.append(backend.logits(backend.hidden[: row_ends[-1]]).clone())
        return row_ends

    with mock.patch.object(NativeBackend, "forward", forward_and_keep_logits):
        tokens = tokens_of(run_one(engine, request(prompt, 24)))
    model = reference_model(folder)
    assert (torch.cat(logits)[: len(prompt)] - reference_logits(model, prompt)).abs().max() < 1e-3
    assert len(tokens) == 24 and tokens == reference_choices(model, prompt, tokens)


@pytest.mark.parametrize("variant", VARIANTS | MULTIMODAL_VARIANTS)
def test_each_family_matches_transformers(tmp_path, make_engine, caplog, variant):
    folder = make_checkpoint(tmp_path, variant)
    assert_like_transformers(folder, make_engine(folder, max_num_batched_tokens=23), random_prompt(100))
    assert "Nothing reads" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_checkpoints_match_transformers(tmp_path, make_engine, dtype):
    folder = make_checkpoint(tmp_path, "qwen3", dtype, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_like_transformers(folder, make_engine(folder), random_prompt(40))


def test_smollm2_matches_transformers(smollm2, make_engine):
    text = "The tide comes in twice a day, because the Moon pulls on the sea. In 1687, Isaac Newton"
    prompt = Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids
    assert_like_transformers(smollm2, make_engine(smollm2), prompt)


@pytest.mark.slow
def test_granite_matches_transformers(granite, make_engine):
    text = "The tide comes in twice a day, because the Moon pulls on the sea. In 1687, Isaac Newton"
    prompt = Tokenizer.from_file(str(granite / "tokenizer.json")).encode(text).ids
    assert_like_transformers(granite, make_engine(granite, max_model_len=256), prompt)


@pytest.fixture
def copied(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def test_the_older_spelling_of_rope_scaling_means_the_same(tmp_path):
    folder = make_checkpoint(tmp_path, "llama-linear")
    expected = model_config(read_hf_config(folder), "config.json")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(config))
    assert model_config(read_hf_config(folder), "config.json") == expected


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "tidal"}, "model_type 'tidal', which transformers .* lacks"),
        ({"quantization_config": {"quant_method": "awq"}}, "No weight .* is quantised, but config.json says awq"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "quantised with hqq"),
        ({"architectures": ["TwoWayLlama"], "auto_map": {"AutoModel": "own.TwoWayLlama"}}, "TwoWayLlama, from code"),
        ({"is_causal": False}, "is_causal to false"),
        ({"configuration_files": ["config.5.0.0.json"]}, "has configuration_files"),
        ({"transformers_weights": "../other.safetensors"}, "outside the model's folder"),
        ({"hidden_size": "wide"}, "config.json is malformed"),
        (
            {"intermediate_size": 91},
            r"gate_proj.weight .* has the shape \(90, 64\), but config.json implies \(91, 64\)",
        ),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"rope_parameters": {"rope_theta": "high"}}, "/config.json has malformed rope_parameters: .*rope_theta"),
        (
            {"rope_parameters": {"rope_type": "linear", "factor": 0}},
            "/config.json has malformed rope_parameters: .*factor",
        ),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(copied, make_engine, changes, complaint):
    edit_config(copied, **changes)
    with pytest.raises(SetupError, match=complaint):
        make_engine(copied)


def test_the_whole_file_is_read_beside_a_stale_index_as_in_transformers(tiny, copied, make_engine):
    (copied / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    assert make_engine(copied).card.identity == make_engine(tiny).card.identity


def test_pickled_weights_are_not_loaded(copied, make_engine):
    (copied / "model.safetensors").rename(copied / "pytorch_model.bin")
    with pytest.raises(SetupError, match="Only safetensors"):
        make_engine(copied)


def test_an_adapter_is_refused(copied, make_engine):
    (copied / "adapter_config.json").write_text("{}")
    with pytest.raises(SetupError, match="holds an adapter"):
        make_engine(copied)


def test_identity_follows_the_weights_config_and_precision_but_not_the_folder(tiny, copied, make_engine):
    identities = [make_engine(tiny).card.identity, make_engine(tiny, dtype="bfloat16").card.identity]
    assert make_engine(copied, max_model_len=50).card.identity == identities[0]
    edit_config(copied, rms_norm_eps=1e-3)
    identities.append(make_engine(copied).card.identity)
    tensors = load_file(copied / "model.safetensors")
    tuned = "model.layers.1.self_attn.v_proj.weight"
    save_file(tensors | {tuned: tensors[tuned] + 0.01}, copied / "model.safetensors")
    identities.append(make_engine(copied).card.identity)
    assert len(set(identities)) == 4


TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # of the tiny model's KV


def test_the_context_defaults_to_the_most_that_fits_and_a_cut_is_reported(make_engine, caplog):
    assert make_engine().card.max_model_len == 256
    assert make_engine(kv_cache_memory_bytes=100 * TOKEN_BYTES, max_model_len=50).card.max_model_len == 50
    assert not caplog.messages
    assert make_engine(kv_cache_memory_bytes=100 * TOKEN_BYTES).card.max_model_len == 96
    [warning] = caplog.messages
    assert "256 tokens to 96" in warning and "--kv-cache-memory-bytes" in warning


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"max_model_len": 257}, "is 257, but the model allows at most 256"),
        ({"max_model_len": 200, "kv_cache_memory_bytes": 100 * TOKEN_BYTES}, "200 tokens needs .* room for 96 tokens"),
        ({"kv_cache_memory_bytes": 2**50}, "is 1048576.00 GiB, and .* is free beside the weights"),
        ({"colocated_workers": 10**9}, "weights need 0.3 MiB on each cpu device, and 0.0 MiB is free"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_numbers(make_engine, settings, complaint):
    with pytest.raises(SetupError, match=complaint):
        make_engine(**settings)
