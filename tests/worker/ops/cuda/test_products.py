"""Quantised linear layers, routers and experts, against the plain ones."""

import pytest
import torch
import torch.nn.functional as F

from tests.worker.ops.cuda.test_kernels import assert_close
from tokenyard.worker.ops.cuda import experts as cuda_experts
from tokenyard.worker.ops.cuda import linear as cuda_linear
from tokenyard.worker.ops.cuda import torch_products
from tokenyard.worker.ops.cuda.device import DeviceProperties, Gpu
from tokenyard.worker.ops.cuda.fp8 import round_rows
from tokenyard.worker.ops.cuda.matrix_spec import MatrixSpec
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.ops.cuda.plain_ops import PlainCudaOps
from tokenyard.worker.ops.experts import Routing
from tokenyard.worker.ops.plain.attention import FP8
from tokenyard.worker.ops.plain.linear import round_to_fp8
from tokenyard.worker.ops.quantization import FP4_VALUES, QuantizedWeight
from tokenyard.worker.startup.self_check.operations import compare
from tokenyard.worker.startup.self_check.workloads import (
    randn,
    random_choices,
    random_experts,
    random_linear,
    random_router,
)

# The interpreter warns of what kernels compute from NaN, and from the unwritten results of other ranks' experts.
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")

WHOLE = 10**6
FORMATS = {
    "plain": (),
    "int8": ("int8", (1, 32), "bfloat16"),
    "int8 by output": ("int8", (1, WHOLE), "float32"),
    "fp8 weights in blocks": ("fp8", (32, 64), "float32"),
    "fp8 by output": ("fp8", (1, WHOLE), "float32", False, True),
    "fp8 by tensor": ("fp8", (WHOLE, WHOLE), "float32", False, True),
    "fp8 in blocks": ("fp8", (32, 128), "bfloat16", False, True),
    "fp8 in blocks of 96": ("fp8", (1, 96), "float32", False, True),
    "int4": ("int4", (1, 128), "float16"),
    "int4 with zero points": ("int4", (1, 32), "float16", True),
    "int4 by output": ("int4", (1, WHOLE), "bfloat16", True),
    "mxfp4": ("mxfp4", (1, 32), "uint8"),
}


def spec_of(name, outputs, inputs, bias=True):
    return MatrixSpec(outputs, inputs, bias, *FORMATS[name])


def ops_of(device, dtype, **options):
    """Our kernels, with none of torch's products, and the plain operations."""
    return CudaOps(device, dtype, 1, fallbacks=["scaled_mm", "grouped_mm"], **options), PlainCudaOps(device, dtype, 1)


@pytest.fixture(params=["half", "bfloat16", "float32"])
def dtype(request, half):
    return half if request.param == "half" else getattr(torch, request.param)


@pytest.mark.parametrize("name", list(FORMATS)[1:])
def test_a_quantised_linear_matches_the_plain_one_with_partial_tiles_and_blocks(device, dtype, name):
    ops, plain_ops = ops_of(device, dtype)
    linear, plain = (random_linear(each, spec_of(name, 70, 300)) for each in (ops, plain_ops))
    x, indices = randn(ops, 3, 300), torch.tensor([69, -1, 3], device=ops.device)
    assert_close(linear(x), plain(x))
    assert torch.equal(linear.embedding(indices), plain.embedding(indices))


@pytest.mark.parametrize("element", ["int4", "mxfp4", "int8", "fp8", "fp8 on an older card"])
def test_every_code_is_widened_exactly(device, dtype, element, monkeypatch):
    monkeypatch.setattr(DeviceProperties, "converts_fp8", element == "fp8" and device.properties.converts_fp8)
    element, octets = element.split()[0], torch.arange(256, dtype=torch.uint8).view(16, 16)
    codes, scales = torch.stack([octets & 15, octets >> 4], 2).flatten(1).long(), torch.ones(16, 1)
    if element == "int4":
        values, expected = octets, codes - 8
    elif element == "mxfp4":
        values, scales, expected = octets, (127 * scales).byte(), torch.tensor(FP4_VALUES)[codes]
    else:
        values = octets.view(torch.int8) if element == "int8" else octets.where(octets % 128 != 127, 0).view(FP8)
        expected = values.float()
    linear = CudaOps(device, dtype, 1).quantized_linear(QuantizedWeight(element, values, scales, (1, 32)))
    assert linear(torch.eye(expected.shape[1], dtype=dtype, device=device.place)).T.tolist() == expected.tolist()


@pytest.mark.parametrize("block", [96, 300])
def test_activations_are_rounded_to_fp8_exactly_as_the_plain_reference_rounds_them(device, half, block):
    x = (torch.randn(3, 300) * torch.tensor([[0], [1e-3], [900]])).to(device.place, half)
    rounded, scales = round_rows(x, block)
    assert torch.equal(rounded.float() * scales.T.repeat_interleave(block, 1)[:, :300], round_to_fp8(x, block))


def test_a_card_without_fp8_arithmetic_leaves_the_activations_as_they_are(device, half, monkeypatch):
    spec, x = spec_of("fp8 by output", 20, 64), randn(CudaOps(device, half, 1), 3, 64)
    unrounded = random_linear(PlainCudaOps(device, half, 1), spec._replace(fp8_activations=False))(x)
    if device.properties.converts_fp8:
        assert (random_linear(ops_of(device, half)[0], spec)(x) - unrounded).abs().max() > 4e-3
    monkeypatch.setattr(DeviceProperties, "converts_fp8", False)
    assert_close(random_linear(CudaOps(device, half, 1), spec)(x), unrounded)


@pytest.mark.parametrize("name", ["int4", "fp8 in blocks", "fp8 by output"])
def test_few_rows_split_a_narrow_weights_inputs_but_never_under_reproducible(device, half, name, monkeypatch):
    monkeypatch.setattr(cuda_linear, "_PROGRAMS_PER_SM", 3)
    (ops, plain), exact = ops_of(device, half), CudaOps(device, half, 1, reproducible=True)
    spec, x = spec_of(name, 40, 640), randn(ops, 20, 640)
    split, whole = random_linear(ops, spec), random_linear(exact, spec)
    assert (split._shares[0], whole._shares[0]) == (256, 768)
    assert_close(split(x[:2]), random_linear(plain, spec)(x[:2]))
    assert torch.equal(whole(x[-1:].clone()), whole(x)[-1:])


@pytest.mark.parametrize("name", ["fp8 by output", "fp8 by tensor"])
def test_torchs_scaled_product_takes_fp8_with_a_scale_for_each_output(device, half, name):
    if not device.properties.converts_fp8:
        pytest.skip("needs FP8 arithmetic")
    ops, plain, spec = CudaOps(device, half, 1), PlainCudaOps(device, half, 1), spec_of(name, 48, 64)
    linear, x = random_linear(ops, spec), randn(ops, 3, 64)
    assert isinstance(linear, torch_products.ScaledLinear)
    assert_close(linear(x), random_linear(plain, spec)(x))


def scaled_mm_in_blocks(x, weight, x_scales, x_recipe, scales, recipe, output_dtype, scaled_mm=F.scaled_mm):
    """torch's product has no blocks on a CPU. On the `meta` device it does check shapes and strides as on a card."""
    on_meta = [each.to("meta") for each in (x, weight, x_scales, scales)]
    scaled_mm(*on_meta[:3], x_recipe, on_meta[3], recipe, output_dtype=output_dtype)
    x, weight = (
        x.float() * x_scales.repeat_interleave(128, 1),
        weight.float() * scales.contiguous().kron(torch.ones(128, 128)),
    )
    return (x @ weight).to(output_dtype)


def test_torchs_scaled_product_takes_blocks_in_large_steps_on_hopper(device, half, monkeypatch):
    spec = MatrixSpec(256, 512, True, "fp8", (128, 128), "bfloat16", False, True)
    if not isinstance(device, Gpu):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(F, "scaled_mm", scaled_mm_in_blocks)
    if not torch_products.has_scaled_mm(spec, device.properties):
        pytest.skip("needs Hopper and CUDA 12.9")
    ops, plain = CudaOps(device, half, 1), PlainCudaOps(device, half, 1)
    linear, x = random_linear(ops, spec), randn(ops, 68, 512)
    assert_close(linear(x[:2]), random_linear(plain, spec)(x[:2]))
    linear._ours = None
    assert_close(linear(x), random_linear(plain, spec)(x))


@pytest.mark.parametrize(
    ("experts", "weight_type", "routing"),
    [
        (128, "float16", Routing(8, True)),
        (5, "float32", Routing(5, False)),
        (24, "float16", Routing(3, True, "sigmoid", groups=4, top_groups=2)),
    ],
)
def test_a_router_chooses_as_the_plain_one_does_in_any_batch(device, experts, weight_type, routing):
    ops, plain_ops = ops_of(device, torch.float16)
    router, plain = (
        random_router(each, MatrixSpec(experts, 300, True), weight_type, routing) for each in (ops, plain_ops)
    )
    x = randn(ops, 6, 300)
    (expert_ids, weights), expected = router(x), plain(x)
    assert torch.equal(expert_ids, expected[0])
    assert_close(weights, expected[1])
    assert torch.equal(router(x[-1:].clone())[1], weights[-1:])


def test_a_router_takes_the_first_of_tied_experts_and_gives_real_ones_to_a_row_of_nan(device, half):
    routing = Routing(3, True, "sigmoid", groups=3, top_groups=2)
    router = CudaOps(device, half, 1).router(torch.ones(6, 32, dtype=half), None, routing)
    x = torch.tensor([[1], [torch.nan], [torch.inf]]).expand(3, 32).to(device.place, half)
    assert router(x)[0].tolist() == [[0, 1, 2]] * 3


def mixture(name, held=range(1, 4), activation="silu", bias=True):
    return held, spec_of(name, 80, 160, bias), spec_of(name, 160, 40, bias), activation


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("plain", "gelu_tanh"),
        ("mxfp4", "swiglu_oai"),
        ("int4 with zero points", "silu"),
        ("fp8 in blocks", "silu"),
        *(pytest.param(name, "silu", marks=pytest.mark.slow) for name in ["int8", "fp8 by output", "fp8 by tensor"]),
    ],
)
def test_experts_match_the_plain_ones_and_give_a_row_the_same_bits_sorted_or_not(device, half, name, activation):
    ops, plain_ops = ops_of(device, half, reproducible=True)
    experts, plain = (random_experts(each, *mixture(name, activation=activation)) for each in (ops, plain_ops))
    inputs = randn(ops, 17, 160), *random_choices(ops, 17, 5, 3)  # of which experts 0 and 4 are other ranks'
    y = experts(*inputs)
    compare(y, plain(*inputs), FP8 if name.startswith("fp8") and isinstance(device, Gpu) else half, stages=2)
    assert torch.equal(experts(*(each[-3:].clone() for each in inputs)), y[-3:])


def test_an_expert_with_several_tiles_of_rows_and_one_with_none_and_a_row_of_nan(device, monkeypatch):
    monkeypatch.setattr(cuda_experts, "_PICKS_AT_ONCE", 32)
    ops, plain_ops = ops_of(device, torch.float32)
    weights = range(3), spec_of("plain", 32, 32), spec_of("plain", 32, 16), "silu"
    x, (expert_ids, shares) = randn(ops, 40, 32), random_choices(ops, 40, 2, 2)
    x[7], rest = torch.nan, torch.arange(40, device=ops.device) != 7
    y, expected = (random_experts(each, *weights)(x, 2 * expert_ids, shares) for each in (ops, plain_ops))
    assert_close(y[rest], expected[rest])


def test_torchs_grouped_product_takes_large_steps_in_bfloat16(device, monkeypatch):
    weights = mixture("plain", bias=False)
    if not torch_products.has_grouped_mm(weights[1], 3, torch.bfloat16, device.properties):
        pytest.skip("needs sm_90 or sm_100")
    ops, plain = CudaOps(device, torch.bfloat16, 1), PlainCudaOps(device, torch.bfloat16, 1)
    experts, inputs = random_experts(ops, *weights), (randn(ops, 9, 160), *random_choices(ops, 9, 5, 2))
    monkeypatch.setattr(experts, "_multiply", None)
    assert_close(experts._run(3, *inputs), random_experts(plain, *weights)(*inputs))
