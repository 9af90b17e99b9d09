"""What cannot be served is refused by name: from the config where that tells, and otherwise from the tensors."""

import shutil

import pytest
import torch

from tests.worker.checkpoints import edit_config, edit_tensors, make_checkpoint, make_encoder
from tests.worker.models.formats.test_dense import LAYER, assert_logprobs_of_twin, mlp_output, reader_of
from tests.worker.models.formats.writers import edit_quantization
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.config_check import check_generator
from tokenyard.worker.startup.startup import start_engine

DOWN = f"{LAYER}mlp.down_proj"
AWQ, GPTQ, FP8 = {"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}, {"quant_method": "fp8"}


def compressed(format="pack-quantized", **weights):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.fixture
def check(plain, tmp_path):
    """Checks a folder that has a config and no weights."""

    def check(table, key="quantization_config", fields=(), **settings):
        shutil.copy(plain / "config.json", tmp_path)
        edit_config(tmp_path, **{key: table}, **dict(fields))
        check_generator(EngineSettings(str(tmp_path), **settings), ranks=1)

    return check


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes.* formats: awq, compressed-tensors, fp8, gptq, mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quantised with modelopt"),
        ({"group_size": 64, "bits": 4}, "its quantization_config does not name"),
        ("int4", "its quantization_config does not name"),
        (AWQ | {"bits": 8}, "in awq with 8 bits"),
        (AWQ | {"version": "GEMV"}, "the version 'GEMV'"),
        (AWQ | {"backend": "llm-awq"}, "the backend 'llm-awq'"),
        (AWQ | {"zero_point": False}, "no zero points"),
        (AWQ | {"group_size": 16}, "groups of 16 inputs"),
        (AWQ | {"group_size": 0}, "blocks of 1 by 0"),
        (AWQ | {"group_size": "big"}, r"quantization_config in .*config.json is malformed: .*group_size"),
        ({"quant_method": "gptq"}, "malformed: .*bits"),
        (GPTQ | {"bits": 3}, "in gptq with 3 bits"),
        (GPTQ | {"bits": 8, "sym": False}, "8 bits and zero points"),
        (GPTQ | {"checkpoint_format": "marlin"}, "the checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "the checkpoint_format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "the pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "a rotation"),
        (GPTQ | {"dynamic": {".*up_proj": {"bits": 2}}}, "with 2 bits"),
        (GPTQ | {"dynamic": {".*up_proj": {"bits": "two"}}}, "malformed: .*bits"),
        (GPTQ | {"dynamic": {"-:*(": {}}}, "is not a regular expression"),
        (FP8 | {"fmt": "e5m2"}, "the fmt 'e5m2'"),
        (FP8 | {"expert_dtype": "fp4"}, "the expert_dtype 'fp4'"),
        (FP8 | {"weight_block_size": [128]}, "malformed: .*weight_block_size"),
        (compressed("nvfp4-pack-quantized", type="float"), "the format 'nvfp4-pack-quantized'"),
        (compressed("dense"), "the format 'dense'"),
        (compressed(num_bits=3), "int weights of 3 bits"),
        (compressed(strategy="tensor_group"), "the strategy 'tensor_group'"),
        (compressed(num_bits=8, symmetric=False), "zero points that are not for packed 4-bit"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity format 'sparse-24-bitmask'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "a transform_config"),
        (compressed() | {"config_groups": {}}, "no scheme for its weights"),
        (compressed() | {"ignore": ["re:("]}, "is not a regular expression"),
        ({"quant_method": "mxfp4"}, "of the model_type 'llama'. mxfp4 is read only for gpt_oss"),
    ],
)
def test_a_format_that_cannot_be_served_is_refused_from_the_config(check, table, complaint):
    with pytest.raises(SetupError, match=complaint):
        check(table)


@pytest.mark.parametrize(
    ("table", "options", "complaint"),
    [
        ({"bits": 4}, {"key": "quantization"}, "its quantization does not name"),
        (compressed(num_bits=2), {"key": "compression_config"}, "int weights of 2 bits"),
        (AWQ, {"quantize": "int8"}, "in awq, which is quantised already. Leave out --quantize int8"),
        (AWQ, {"fields": {"hidden_act": "relu"}}, "'relu' takes the transformers path, which reads no quantised"),
    ],
)
def test_a_format_that_cannot_go_with_the_model_or_the_flags_is_refused_from_the_config(
    check, table, options, complaint
):
    with pytest.raises(SetupError, match=complaint):
        check(table, **options)


def test_an_order_that_leaves_no_trace_in_the_tensors_goes_with_experts(check):
    for table in [
        GPTQ | {"desc_act": True, "static_groups": True},
        GPTQ | {"desc_act": True, "group_size": -1},
        compressed(actorder="weight"),
    ]:
        assert check(table, fields={"model_type": "mixtral"}) is None


def test_a_quantised_embedder_is_refused(tmp_path):
    edit_config(make_encoder(tmp_path), quantization_config=FP8)
    with pytest.raises(SetupError, match="a model to embed, and only those that generate text may be quantised"):
        start_engine(EngineSettings(str(tmp_path)), rendezvous=None)


@pytest.fixture
def copied(written, tmp_path):
    return lambda name: shutil.copytree(written(name)[0], tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("awq", {"group_size": 64}, r"qzeros .* has the shape \(1, 16\), but config.json implies \(2, 16\)"),
        ("awq", GPTQ, r"qweight .* has the shape \(128, 16\), but config.json implies \(16, 128\)"),
        ("awq", {"modules_to_not_convert": ["up_proj"]}, "up_proj is quantised in .* says that it is not"),
        ("gptq", {"bits": 8}, "qweight .* has the shape"),
        ("gptq with zero points", {"sym": True}, "qzeros .* has zero points, but config.json says symmetric"),
        ("gptq", {"dynamic": {"-:.*o_proj": {}}}, "o_proj is quantised in .* says that it is not"),
        ("fp8 blocks", {"weight_block_size": [128, 128]}, r"scale_inv .* \(2, 2\), but config.json implies \(1, 1\)"),
        ("fp8 blocks", {"weight_block_size": None}, "scale_inv .* has the shape"),
        ("compressed-tensors W8A8", FP8, "is stored as I8, and has to be F8_E4M3"),
        ("compressed-tensors W4A16_ASYM", compressed(), "zero_point .* is not zero, but config.json says symmetric"),
        ("compressed-tensors W4A16", compressed(symmetric=False), r"lack .*q_proj\.weight_zero_point"),
        ("compressed-tensors W4A16", compressed(actorder="group"), r"lack .*q_proj\.weight_g_idx"),
        ("compressed-tensors W4A16", {"ignore": ["re:.*gate"]}, "gate_proj is quantised in .* says that it is not"),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused(copied, make_engine, name, changes, complaint):
    edit_quantization(folder := copied(name), **changes)
    with pytest.raises(SetupError, match=complaint):
        make_engine(folder, kernels="torch")


@pytest.mark.parametrize(
    ("name", "tensor", "change", "complaint"),
    [
        ("awq", "scales", None, r"lack .*down_proj\.scales"),
        ("awq", "qzeros", lambda old: old.long(), "qzeros .* is stored as I64, and has to be I32"),
        ("gptq act-order", "g_idx", None, r"lack .*down_proj\.g_idx"),
        ("gptq act-order", "g_idx", lambda old: old.clamp(min=1), "does not put its inputs in groups of 32"),
        ("gptq", "g_idx", lambda old: old + 10**6, "does not put its inputs in groups of 128"),
        ("fp8 blocks", "weight_scale_inv", None, r"lack .*down_proj\.weight_scale"),
        ("fp8 blocks", "weight_scale_inv", lambda old: old.T.contiguous(), r"has the shape \(6, 2\)"),
        ("fp8 blocks", "weight", lambda old: old.bfloat16(), "is stored as BF16, and has to be F8_E4M3"),
        ("fp8 blocks", "weight", lambda old: old.view(torch.float8_e5m2), "is stored as F8_E5M2"),
        ("compressed-tensors W8A8", "weight_scale", None, r"lack .*down_proj\.weight_scale"),
        ("compressed-tensors W4A16", "weight_packed", None, r"lack .*down_proj\.weight_packed"),
    ],
)
def test_a_damaged_tensor_is_named(copied, make_engine, name, tensor, change, complaint):
    def damage(tensors):
        old = tensors.pop(f"{DOWN}.{tensor}")
        return tensors | ({f"{DOWN}.{tensor}": change(old)} if change else {})

    edit_tensors(folder := copied(name), damage)
    with pytest.raises(SetupError, match=complaint):
        make_engine(folder, kernels="torch")


@pytest.mark.parametrize("name", ["gptq", "compressed-tensors W4A16", "fp8 blocks"])
def test_quantised_tensors_are_refused_if_the_config_is_silent(copied, make_engine, name):
    edit_config(folder := copied(name), quantization_config=None)
    with pytest.raises(SetupError, match=r"is stored as .*, and config\.json has no quantization_config"):
        make_engine(folder)


def test_dequantised_tensors_with_a_stale_config_load_once_that_is_overridden(tmp_path, make_engine):
    expected = make_checkpoint(tmp_path / "plain")
    edit_config(stale := make_checkpoint(tmp_path / "stale"), quantization_config=AWQ)
    with pytest.raises(SetupError, match=r"No weight .* is quantised, .* --hf-overrides"):
        make_engine(stale)
    assert_logprobs_of_twin(make_engine(stale, kernels="torch", hf_overrides={"quantization_config": None}), expected)


def test_an_order_that_the_config_does_not_admit_to_is_followed_but_never_divided(copied, written, make_engine):
    edit_quantization(folder := copied("gptq act-order"), desc_act=False)
    assert_logprobs_of_twin(make_engine(folder, kernels="torch"), written("gptq act-order")[1])
    with pytest.raises(SetupError, match=r"down_proj is quantised in act-order, but config\.json does not say so"):
        reader_of(folder).linear(LAYER, mlp_output(TPGroup(1, 2)))


def test_ranks_that_would_cut_a_group_too_finely_are_refused(written):
    with pytest.raises(SetupError, match=r"inputs 240 to 288 of .*down_proj.* Choose another --tensor-parallel"):
        reader_of(written("awq")[0]).linear(LAYER, mlp_output(TPGroup(5, 8)))


def test_ranks_cannot_gather_uneven_parts_of_the_inputs_of_a_matrix_in_act_order(written):
    with pytest.raises(SetupError, match="its 384 inputs have to be divided evenly"):
        reader_of(written("gptq act-order")[0]).linear(LAYER, mlp_output(tp := TPGroup(0, 5)), tp)
