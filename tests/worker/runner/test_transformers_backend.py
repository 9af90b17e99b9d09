"""The transformers backend, held to transformers' own generation."""

import gc
import logging
from functools import partial

import pytest
import torch
from huggingface_hub import snapshot_download
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, Cache

from tests.worker.checkpoints import (
    TRANSFORMERS_VARIANTS,
    edit_config,
    make_checkpoint,
    reference_choices,
    reference_greedy,
    reference_logits,
    reference_model,
)
from tests.worker.requests import random_prompt, request, run_one, tokens_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.machine import usable_cores
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load

PROMPT = random_prompt(50)
SAMPLING = Sampling(seed=3, temperature=0.9, top_p=0.9, repetition_penalty=1.2)


@pytest.fixture
def make_engine(make_engine):
    """Makes engines with one thread.

    These models are too small for more, and spinning threads crawl on a busy machine.
    """
    return partial(make_engine, colocated_workers=usable_cores())


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A checkpoint with one recurrent layer and one of attention."""
    return make_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_next-gelu")


@pytest.mark.parametrize("variant", TRANSFORMERS_VARIANTS)
def test_each_type_gives_the_greedy_tokens_of_transformers(tmp_path, make_engine, variant):
    engine = make_engine(make_checkpoint(tmp_path, variant), max_num_batched_tokens=23)
    tokens = tokens_of(run_one(engine, request(PROMPT, 12), crowd=[request(random_prompt(9, seed=1), 12)]))
    assert not engine.card.shares_blocks
    assert len(tokens) == 12 and tokens == reference_choices(reference_model(tmp_path), PROMPT, tokens)


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
PHI3 = {"hidden_act": "gelu", "pad_token_id": 0}  # an activation that the native path lacks


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mpt", {"max_seq_len": 32}),
        ("moshi", {"sliding_window": 32, "ffn_dim": 64}),
        ("phi3", PHI3 | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
    ],
)
def test_the_context_ends_where_the_module_would_crash_or_go_wrong(tmp_path, make_engine, caplog, model_type, fields):
    small = {"vocab_size": 211, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "eos_token_id": 2}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **small, **fields)).save_pretrained(tmp_path)
    engine = make_engine(tmp_path, max_num_batched_tokens=16)
    assert engine.card.max_model_len == 32
    assert ("tokens to 32, since" in caplog.text) == (model_type != "mpt")  # whose own limit that is
    expected = reference_greedy(reference_model(tmp_path), PROMPT[:20], 12)
    assert tokens_of(run_one(engine, request(PROMPT[:20], 12))) == expected


def test_a_module_that_masks_its_sliding_window_is_served_past_it(tmp_path, make_engine):
    engine = make_engine(make_checkpoint(tmp_path, "mistral", hidden_act="gelu", sliding_window=20))
    assert not engine.card.shares_blocks
    assert tokens_of(run_one(engine, request(PROMPT, 12))) == reference_greedy(reference_model(tmp_path), PROMPT, 12)


def test_gpt2_gives_the_greedy_tokens_of_transformers(make_engine):
    folder = snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"])
    prompt = [464, 16100, 2058, 287, 5403, 257, 1110, 11, 780]
    engine = make_engine(folder, max_num_batched_tokens=4)
    assert engine.card.max_model_len == 1024
    tokens = tokens_of(run_one(engine, request(prompt, 8)))
    assert len(tokens) == 8 and tokens == reference_choices(reference_model(folder), prompt, tokens)


@pytest.mark.parametrize("variant", ["mamba", "gemma"])
def test_prompt_logprobs_match_transformers(tmp_path, make_engine, variant):
    engine = make_engine(make_checkpoint(tmp_path, variant), max_num_batched_tokens=23)
    [delta] = run_one(engine, request(PROMPT, 1, prompt_logprobs=1), crowd=[request([5, 6, 7], 4)])
    expected = reference_logits(reference_model(tmp_path), PROMPT).log_softmax(1)[range(49), PROMPT[1:]]
    assert [each.logprob for each in delta.prompt.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)


def test_no_block_is_published_or_reused(hybrid, make_engine):
    engine = make_engine(hybrid)
    first, second = (run_one(engine, request(PROMPT), crowd=[request(PROMPT)]) for _ in range(2))
    assert tokens_of(first) == tokens_of(second)
    assert second[0].prompt.cached_tokens == 0
    assert engine.scheduler.kv_cache.take_changes() == ([], [])


def test_a_stream_resumes_by_recomputing(hybrid, make_engine):
    engine, generate = make_engine(hybrid), request(PROMPT, 16, SAMPLING)
    whole = tokens_of(run_one(engine, generate))
    assert tokens_of(run_one(engine, replace(generate, generated=whole[:7]))) == whole[7:]


def test_preemption_changes_no_token(tmp_path, make_engine):
    folder = make_checkpoint(tmp_path, "gemma")
    requests = [request(random_prompt(20, seed), 50, SAMPLING) for seed in range(3)]
    token_bytes = 2 * 2 * 2 * 16 * 4
    roomy, tight = make_engine(folder), make_engine(folder, kv_cache_memory_bytes=130 * token_bytes)
    expected, streams = roomy.run(requests), tight.run(requests)
    assert (tight.limits.blocks, roomy.scheduler.preemptions) == (8, 0)
    assert tight.scheduler.preemptions
    assert streams == expected


def test_a_sliding_layer_is_charged_for_its_window_and_not_for_the_context(tmp_path, make_engine):
    folder, layer_bytes = make_checkpoint(tmp_path, "gemma2"), 2 * 2 * 16 * 4  # of two layers, one slides
    budget = 300 * layer_bytes  # which would hold 150 tokens of both
    flags = {"max_model_len": 200, "max_num_seqs": 1, "max_num_batched_tokens": 32}
    engine = make_engine(folder, kv_cache_memory_bytes=budget, **flags)
    assert len(tokens_of(run_one(engine, request(random_prompt(190), 10)))) == 10
    assert (engine.limits.blocks * 16 + 20 + 32) * layer_bytes <= budget


def test_the_caches_of_ended_sequences_are_freed(hybrid, make_engine):
    def live_caches():
        gc.collect()
        return sum(issubclass(type(each), Cache) for each in gc.get_objects())

    engine = make_engine(hybrid)
    before = live_caches()
    run_one(engine, request(PROMPT, 6), crowd=[request([seed], 2) for seed in range(5)])
    assert live_caches() == before + 1  # the last goes with the next step


def test_start_up_says_which_path_is_taken(tiny, hybrid, make_engine, caplog):
    with caplog.at_level(logging.INFO, "tokenyard"):
        make_engine(tiny)
        make_engine(hybrid)
    assert "the native path, for the model_type 'llama'" in caplog.text
    assert "the transformers path, for the hidden_act 'gelu'" in caplog.text


def test_tensor_parallelism_is_refused(hybrid):
    with pytest.raises(SetupError, match=r"'gelu' .* no --tensor-parallel"):
        load(EngineSettings(str(hybrid)), TPGroup(0, 2))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 91}, r"fc1.bias .* has the shape \(90,\), but config.json implies \(91,\)"),
    ],
)
def test_weights_that_do_not_match_the_config_are_never_made_up(tmp_path, make_engine, changes, complaint):
    edit_config(make_checkpoint(tmp_path, "phi"), **changes)
    with pytest.raises(SetupError, match=complaint):
        make_engine(tmp_path)


def test_quantised_weights_are_refused_even_if_the_config_is_silent(tmp_path, make_engine):
    path = make_checkpoint(tmp_path, "phi") / "model.safetensors"
    tensors, name = load_file(path), "model.layers.0.mlp.fc1.weight"
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, path)
    with pytest.raises(SetupError, match=r"fc1\.weight .* is stored as F8_E4M3"):
        make_engine(tmp_path)


def test_a_config_cannot_name_code_or_a_pickle_to_load(tmp_path, make_engine):
    expected = reference_greedy(reference_model(make_checkpoint(tmp_path, "phi")), PROMPT, 4)
    (tmp_path / "own.py").write_text("raise SystemExit")
    (tmp_path / "adapter_model.bin").write_text("not even a pickle")
    edit_config(
        tmp_path,
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        attn_implementation="no such kernel",
        _attn_implementation_internal="no such kernel",
    )
    assert tokens_of(run_one(make_engine(tmp_path), request(PROMPT, 4))) == expected
    edit_config(tmp_path, transformers_weights="adapter_model.bin")
    with pytest.raises(SetupError, match=r"transformers_weights 'adapter_model\.bin'\. Only safetensors"):
        make_engine(tmp_path)


@pytest.mark.parametrize(
    ("auto_class", "model_type", "name"),
    [(AutoModel, "bert", "BertModel"), (AutoModelForSeq2SeqLM, "t5", "T5ForConditionalGeneration")],
)
def test_a_model_that_is_not_a_decoder_is_refused_by_name(tmp_path, make_engine, auto_class, model_type, name):
    sizes = {"vocab_size": 200, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    auto_class.from_config(AutoConfig.for_model(model_type, **sizes)).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=f"{name} is not a decoder"):
        make_engine(tmp_path)
