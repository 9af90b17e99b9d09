"""Adapters that peft has written, against peft's own logits."""

from unittest import mock

import pytest
import torch
from msgspec import structs

from tests.adapters import store_adapter, write_adapter
from tests.matrix import matrix
from tests.worker.checkpoints import MULTIMODAL_VARIANTS, VARIANTS, make_checkpoint, reference_logits, reference_model
from tests.worker.images import WIDE, asking, image_prompt, make_vision_checkpoint, reference_logprobs
from tests.worker.models.formats.writers import ACT_ORDER_WRITERS, SIZES, WRITERS, quantize_checkpoint
from tests.worker.peft_adapters import save_with_peft
from tests.worker.requests import answer, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import FinishReason, Sampling
from tokenyard.worker.machine import MemoryShortage
from tokenyard.worker.runner.native_backend import NativeBackend
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.adapter_sizing import fitted_slots
from tokenyard.worker.startup.config_check import check_generator
from tokenyard.worker.startup.loading import load

PROMPT = random_prompt(40)


def settings_for(folder, tmp_path, **fields):
    return EngineSettings(str(folder), kv_cache_memory_bytes=4 << 20, adapter_store=str(tmp_path / "store"), **fields)


def assert_like_peft(engine, adapter, model, prompt=PROMPT):
    """Compares every logit of the prompt, and then the greedy tokens, which graphs compute."""
    logits, forward = [], NativeBackend.forward

    def forward_and_keep_logits(backend, step, batch):
        row_ends = forward(backend, step, batch)
        backend.plan_logits(batch.req_indices.repeat(batch.counts), row_ends[-1])
        logits.append(backend.logits(backend.hidden[: row_ends[-1]]).clone())
        return row_ends

    with mock.patch.object(NativeBackend, "forward", forward_and_keep_logits):
        deltas = run_one(engine, request(prompt, 6, adapter=adapter, prompt_logprobs=0))
    assert deltas[-1].fault is None
    expected = reference_logits(model, prompt + (tokens := tokens_of(deltas))[:-1])
    assert (torch.cat(logits)[: len(prompt)] - expected[: len(prompt)]).abs().max() < 1e-3
    assert tokens == expected[len(prompt) - 1 :].argmax(1).tolist()
    logprobs = expected.log_softmax(1)[range(len(prompt) - 1), prompt[1:]].tolist()
    assert [each.logprob for each in deltas[0].prompt.logprobs] == pytest.approx(logprobs, abs=1e-3)


def check(tmp_path, folder, twin=None, settings=None, **options):
    model = save_with_peft(tmp_path / "adapter", reference_model(twin or folder), **options)
    engine = load(settings_for(folder, tmp_path, max_num_batched_tokens=23, **settings or {})).engine()
    assert_like_peft(engine, store_adapter(tmp_path / "store", tmp_path / "adapter"), model)


QUICK = ["llama", "phi3", "qwen3_next", "qwen3_5", "deepseek_v3", "gemma4_text", "gemma4_text-experts", "granite"]


@pytest.mark.parametrize("variant", matrix(VARIANTS | MULTIMODAL_VARIANTS, quick=QUICK))
def test_each_family_gives_pefts_logits(tmp_path, variant):
    check(tmp_path, make_checkpoint(tmp_path / "model", variant))


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "r": 20},
        {"rank_pattern": {"k_proj": 33, r"1\.mlp\..*": 1}, "alpha_pattern": {"^lm_head": 2, "v_proj": 20}},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "task_type": "CAUSAL_LM"},
        {"target_modules": ["embed_tokens", "lm_head"], "dtype": torch.bfloat16},
        {"target_modules": "all-linear", "dtype": torch.float16},
    ],
    ids=["rslora", "patterns", "a few modules", "tables in bfloat16", "float16"],
)
def test_each_option_gives_pefts_logits(tmp_path, options):
    check(tmp_path, make_checkpoint(tmp_path / "model", "llama-biases", torch.bfloat16), **options)


@pytest.mark.parametrize("variant", ["gemma3", "qwen3_5"])
def test_so_does_all_linear_on_a_multimodal_model_that_was_trained_on_text(tmp_path, variant):
    check(tmp_path, make_checkpoint(tmp_path / "model", variant), target_modules="all-linear", trains_towers=False)


def test_so_does_a_hybrid_model_on_plain_torch(tmp_path):
    check(tmp_path, make_checkpoint(tmp_path / "model", "qwen3_next"), settings={"kernels": "torch"})


@pytest.mark.parametrize(
    "writer", matrix(["compressed-tensors mixed", "fp8 blocks", "gptq act-order"], quick=["gptq act-order"])
)
def test_so_does_an_adapter_over_packed_weights(tmp_path, writer):
    plain = make_checkpoint(tmp_path / "plain", **SIZES)
    check(tmp_path, *quantize_checkpoint(plain, tmp_path, (WRITERS | ACT_ORDER_WRITERS)[writer]))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["idefics3", "qwen3_vl"])
def test_so_does_a_prompt_with_an_image(tmp_path, variant):
    model = reference_model(folder := make_vision_checkpoint(tmp_path / "model", variant))
    save_with_peft(tmp_path / "adapter", model)  # which adapts the model in place
    adapter = store_adapter(tmp_path / "store", tmp_path / "adapter")
    prompt = structs.replace(image_prompt(variant, 9, WIDE, 7), adapter=adapter)
    generate = asking(prompt, 1, prompt_logprobs=1)
    [delta] = run_one(load(settings_for(folder, tmp_path)).engine(), generate)
    expected = reference_logprobs(model, prompt, [])[:-1].amax(1).tolist()
    assert [each.top[0][1] for each in delta.prompt.logprobs] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_so_does_one_on_smollm2(tmp_path, smollm2):
    model = save_with_peft(
        tmp_path / "adapter", reference_model(smollm2), r=16, lora_alpha=1, target_modules="all-linear"
    )
    engine = load(structs.replace(settings_for(smollm2, tmp_path), max_model_len=64, max_loras=1)).engine()
    assert_like_peft(engine, store_adapter(tmp_path / "store", tmp_path / "adapter"), model)


def test_many_adapters_take_turns_in_few_slots_with_the_bits_that_each_has_alone(tmp_path):
    folder, shapes = make_checkpoint(tmp_path / "model"), {"model.layers.0.mlp.up_proj": (90, 64), "lm_head": (211, 64)}
    adapters = [
        store_adapter(tmp_path / "store", write_adapter(tmp_path / "adapter", seed, shapes, r=1 + seed % 20))
        for seed in range(200)
    ]
    requests = [
        request(PROMPT[: 20 + place % 9], 3 + place % 4, Sampling(seed=1), adapter=adapter, logprobs=2)
        for place, adapter in enumerate([None, *adapters, None, *adapters[::7]])
    ]
    loaded = load(settings := settings_for(folder, tmp_path, max_loras=16, max_cpu_loras=20))
    streams = loaded.engine().run(requests)
    assert {deltas[-1].finish for deltas in streams.values()} == {FinishReason.LENGTH} and len(streams) == len(requests)
    assert len({streams[each.attempt][0].logprobs[0].logprob for each in requests[:201]}) == 201
    for each in requests[1::19]:
        assert answer(run_one(loaded.engine(), each)) == answer(streams[each.attempt])
    without = load(structs.replace(settings, adapter_store=None)).engine()
    for each in requests[0], requests[201]:
        assert answer(run_one(without, each)) == answer(streams[each.attempt])


@pytest.mark.parametrize(
    ("variant", "targets", "fault"),
    [
        ("youtu", ["kv_b_proj"], "layers.0.self_attn.kv_b_proj, which cannot be adapted"),
        ("llava", ["q_proj"], "vision_tower"),
    ],
)
def test_a_module_that_cannot_be_adapted_is_named(tmp_path, variant, targets, fault):
    folder = make_checkpoint(tmp_path / "model", variant)
    save_with_peft(tmp_path / "adapter", reference_model(folder), target_modules=targets)
    adapted = request(PROMPT, adapter=store_adapter(tmp_path / "store", tmp_path / "adapter"))
    assert fault in run_one(load(settings_for(folder, tmp_path)).engine(), adapted)[-1].fault


def test_an_adapter_of_stacked_experts_is_refused(tmp_path):
    model = reference_model(make_checkpoint(tmp_path / "model", "qwen3_moe"))
    save_with_peft(tmp_path / "adapter", model, target_modules=["q_proj", "down_proj"])
    with pytest.raises(SetupError, match="target_parameters"):
        store_adapter(tmp_path / "store", tmp_path / "adapter")


def test_an_adapter_that_brings_another_embedding_is_refused(tmp_path):
    model = reference_model(folder := make_checkpoint(tmp_path / "model"))
    model.get_input_embeddings().weight[-1] += 1
    save_with_peft(tmp_path / "adapter", model, target_modules=["embed_tokens"])
    adapted = request(PROMPT, adapter=store_adapter(tmp_path / "store", tmp_path / "adapter"))
    assert "whole embed_tokens" in run_one(load(settings_for(folder, tmp_path)).engine(), adapted)[-1].fault


def test_the_transformers_path_refuses_adapters(tmp_path):
    with pytest.raises(SetupError, match="no --enable-lora"):
        check_generator(settings_for(make_checkpoint(tmp_path, "llama-gelu"), tmp_path), ranks=1)


def test_the_slots_leave_room_for_the_kv_cache():
    gpu, cpu = EngineSettings("", device="cuda"), EngineSettings("")
    assert [fitted_slots(gpu, 10, free_bytes) for free_bytes in (10, 250, 10_000)] == [1, 3, 16]
    assert fitted_slots(structs.replace(gpu, max_loras=20), 10, 250) == 20
    for settings in structs.replace(cpu, max_loras=20), structs.replace(gpu, max_loras=20, kv_cache_memory_bytes=60):
        with pytest.raises(MemoryShortage, match="Lower --max-loras"):
            fitted_slots(settings, 10, 250)
