"""Formats go with experts in each layout, with fused projections, and with text models that are nested."""

import logging
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.matrix import matrix
from tests.worker.checkpoints import edit_config, edit_tensors, make_checkpoint
from tests.worker.models.formats import writers
from tests.worker.models.formats.test_dense import LAYER, assert_logprobs_of_twin, source_of
from tests.worker.models.formats.writers import ACT_ORDER_WRITERS, WRITERS, edit_quantization, quantize_checkpoint
from tests.worker.requests import logprobs_of, random_prompt, request, run_one
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.models.formats.registry import FORMATS
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.ops.quantization import quantize
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.config_check import check_generator

_STACKS = ("experts.gate_up_proj", "experts.down_proj", "input_linear.weight", "output_linear.weight")
AWQ, GPTQ = partial(writers.awq, group_size=32), partial(writers.gptq, group_size=32)
FP8_BLOCKS = partial(writers.transformers_fp8, block=(32, 32))
W4A16 = partial(writers.compressed_tensors, schemes=[writers.scheme("W4A16_ASYM", group_size=32)])


def is_stack(name):
    return name.endswith(_STACKS)


def is_matrix(name):
    return is_stack(name) or (writers.is_projection(name) and "vision" not in name)


def is_matrix_or_router(name):
    return is_matrix(name) or name.endswith("mlp.gate.weight")


def is_wide(name):
    """As Qwen quantises its hybrid models: the projections with one output for a head stay as they are."""
    return "visual" not in name and (is_matrix(name) or name.endswith(("qkv.weight", "_z.weight", "qkvz.weight")))


def is_any_linear(name):
    return is_wide(name) or name.endswith(("_ba.weight", "_b.weight", "_a.weight", "shared_expert_gate.weight"))


def fp8_for_each_half(matrices):
    """Stacked experts as transformers holds them with no block size: the gate and the up each have a scale."""
    stored, meant = {}, {}
    for name, weight in matrices.items():
        parts = weight.unflatten(1, (2 if "gate_up" in name else 1, -1))
        scales = parts.abs().amax((2, 3), keepdim=True) / 448
        values = (parts / scales).to(torch.float8_e4m3fn)
        stored |= {name: values.flatten(1, 2), f"{name}_scale_inv": scales[..., 0]}
        meant[name] = (values.float() * scales).flatten(1, 2)
    return stored, meant, {"quant_method": "fp8", "weight_block_size": None}


@pytest.fixture
def write(tmp_path):
    def write(variant, writer, chosen=is_matrix, **sizes):
        return quantize_checkpoint(make_checkpoint(tmp_path / "plain", variant, **sizes), tmp_path, writer, chosen)

    return write


CASES = {
    "qwen3_moe in awq, with its routers": ("qwen3_moe", AWQ, is_matrix_or_router),
    "qwen3_moe in fp8 blocks": ("qwen3_moe", FP8_BLOCKS),
    "qwen3_moe in fp8 blocks that the gate does not fill": ("qwen3_moe", WRITERS["compressed-tensors FP8_BLOCK"]),
    "mixtral in gptq": ("mixtral", GPTQ),
    "mixtral in static fp8": ("mixtral", WRITERS["fp8 static tensors"]),
    "glm4_moe in W4A16": ("glm4_moe", W4A16),
    "glm4_moe in W8A8": ("glm4_moe", WRITERS["compressed-tensors W8A8"]),
    "granitemoe in stacked fp8 blocks": ("granitemoe", FP8_BLOCKS),
    "gemma4 in stacked fp8": ("gemma4_text-experts", fp8_for_each_half, is_stack),
    "gpt_oss in mxfp4": ("gpt_oss", writers.mxfp4, is_stack),
    "qwen3_5_moe, nested, in fp8 blocks": ("qwen3_5_moe", FP8_BLOCKS, is_wide),
    "qwen3_5, nested, in gptq": ("qwen3_5", GPTQ, is_wide),
    "qwen3_next in fp8 blocks that straddle heads": ("qwen3_next", FP8_BLOCKS, is_wide),
    "qwen3_next in awq": ("qwen3_next", AWQ, is_wide),
    "qwen3_next in W4A16, with its gates": ("qwen3_next", W4A16, is_any_linear),
    "phi3 in FP8": ("phi3", WRITERS["compressed-tensors FP8"]),
    "gemma3, nested, in W8A8": ("gemma3", WRITERS["compressed-tensors W8A8"]),
}
QUICK = ["qwen3_moe in awq, with its routers", "granitemoe in stacked fp8 blocks", "gpt_oss in mxfp4"]
QUICK += ["qwen3_5, nested, in gptq", "phi3 in FP8"]


def test_the_quick_suite_has_every_format():
    """test_dense.py runs each of `WRITERS`. A format that holds only experts needs a quick case here."""
    matrices = {f"{LAYER}mlp.down_proj.weight": torch.randn(128, 128)}
    stacks = {f"{LAYER}mlp.experts.down_proj": torch.randn(2, 128, 128)}
    configs = [writer(matrices)[2] for writer in WRITERS.values()]
    configs += [writer(stacks)[2] for _, writer, *chosen in map(CASES.get, QUICK) if chosen == [is_stack]]
    assert {config["quant_method"] for config in configs} == FORMATS.keys()


@pytest.mark.parametrize("case", matrix(CASES, quick=QUICK))
def test_a_family_has_the_logprobs_of_its_twin_in_transformers(write, make_engine, caplog, case):
    sizes = {"num_experts": 8} if "routers" in case else {}  # AWQ packs eight outputs into a word
    quantized, twin = write(*CASES[case], **sizes)
    engine = make_engine(quantized, kernels="torch")
    assert [each.message for each in caplog.records if each.levelno >= logging.WARNING] == []
    assert_logprobs_of_twin(engine, twin)


@pytest.mark.parametrize("case", matrix(["gpt_oss in mxfp4", "glm4_moe in W4A16"], quick=["gpt_oss in mxfp4"]))
def test_the_kernels_match_the_twin_and_give_the_same_bits_alone_and_in_a_crowd(write, make_engine, case):
    quantized, twin = write(*CASES[case])
    assert_logprobs_of_twin(make_engine(quantized), twin)
    crowd = [request(random_prompt(3 + each, each + 1), 2 + each) for each in range(12)]
    alone, together = (
        logprobs_of(run_one(make_engine(quantized), request(random_prompt(50), 12, logprobs=3), others))
        for others in ([], crowd)
    )
    assert alone == together


def test_experts_are_read_in_the_layout_that_the_checkpoint_has(tmp_path, make_engine):
    def separately(tensors):
        for name in [name for name in tensors if is_stack(name)]:
            prefix, stacked = name.rsplit(".", 2)[0], tensors.pop(name)
            kinds = ["gate", "up"] if "input_linear" in name else ["down"]
            for expert, weights in enumerate(stacked):
                for kind, weight in zip(kinds, weights.chunk(len(kinds)), strict=True):
                    tensors[f"{prefix}.experts.{expert}.{kind}_proj.weight"] = weight.clone()
        return tensors

    published, other = (make_checkpoint(tmp_path / name, "granitemoe") for name in ("published", "other"))
    edit_tensors(other, separately)
    assert_logprobs_of_twin(make_engine(other, kernels="torch"), published)


@pytest.mark.parametrize("variant", matrix(["qwen3_moe", "granitemoe", "gpt_oss"], quick=["qwen3_moe"]))
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_quantize_rounds_experts_but_not_routers(tmp_path, make_engine, variant, kind):
    def rounded(name, weight):
        if variant == "gpt_oss" and is_stack(name):
            return rounded("", weight.mT).mT.contiguous()
        if kind == "int8":
            values, scales = quantize(weight)
            return (values * scales[..., None].float()).flatten(-2)
        scales = weight.abs().amax(-1, keepdim=True) / 448
        return (weight / scales).to(torch.float8_e4m3fn).float() * scales

    def is_rounded(name):
        return is_matrix(name) or (kind == "int8" and name.endswith(("embed_tokens.weight", "lm_head.weight")))

    plain, twin = (make_checkpoint(tmp_path / name, variant) for name in ("plain", "twin"))
    edit_tensors(
        twin, lambda old: {name: rounded(name, each) if is_rounded(name) else each for name, each in old.items()}
    )
    assert_logprobs_of_twin(make_engine(plain, kernels="torch", quantize=kind), twin)


def test_a_rank_reads_only_its_own_experts_and_does_not_report_the_others(write, caplog):
    quantized, _ = write("qwen3_moe", AWQ)
    edit_tensors(quantized, lambda old: old | {f"{LAYER}mlp.experts.30.up_proj.scales": torch.ones(1)})
    source = source_of(quantized)
    source.build(PlainCpuOps(torch.float32), TPGroup(0, 2))
    source.checkpoint.report_unread()
    [warning] = caplog.messages
    assert "experts.30.up_proj.scales" in warning and warning.count("experts.") == 1
    assert {each.name.split(".")[5] for each in source.checkpoint._read if ".experts." in each.name} == {"0", "1"}


@pytest.mark.parametrize(
    ("plain_part", "complaint"),
    [
        ("experts.2.", "The experts 0 and 2 of model.layers.0.mlp are stored in different formats"),
        ("up_proj", r"experts\.0\.gate_proj and .*experts\.0\.up_proj are stored in different formats"),
    ],
)
def test_experts_of_one_layer_that_differ_in_format_are_refused(write, make_engine, plain_part, complaint):
    quantized, _ = write("qwen3_moe", AWQ, lambda name: is_matrix(name) and plain_part not in name)
    with pytest.raises(SetupError, match=complaint):
        make_engine(quantized, kernels="torch")


def test_act_order_in_experts_is_refused_from_the_config_or_else_from_the_tensors(write, make_engine):
    quantized, _ = write("mixtral", ACT_ORDER_WRITERS["gptq act-order"])
    with pytest.raises(SetupError, match="in gptq with act-order, which is not supported in experts"):
        check_generator(EngineSettings(str(quantized)), ranks=1)
    edit_quantization(quantized, desc_act=False)
    with pytest.raises(SetupError, match="w1 is quantised in act-order, which is not supported in experts"):
        make_engine(quantized, kernels="torch")


def test_gpt_oss_in_another_format_is_refused_from_the_config(tmp_path):
    edit_config(tmp_path, model_type="gpt_oss", quantization_config={"quant_method": "awq"})
    with pytest.raises(SetupError, match="gpt_oss only in mxfp4 or unquantised"):
        check_generator(EngineSettings(str(tmp_path)), ranks=1)


def test_the_memory_check_counts_mxfp4_as_it_is_stored(write):
    quantized, _ = write(*CASES["gpt_oss in mxfp4"])
    stored_bytes = sum(each.nbytes for each in load_file(quantized / "model.safetensors").values())
    assert source_of(quantized).weights(PlainCpuOps(torch.float32)).nbytes == stored_bytes
