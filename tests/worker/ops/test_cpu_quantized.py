"""The CPU's products with packed weights. Each encoding is compiled anew, so only a few are multiplied."""

import os
import subprocess
import sys

import pytest
import torch

from tests.worker.ops import reference
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.ops.quantization import QuantizedWeight

FORMATS = {  # the element, the block, the scales' type, and whether there are zero points
    "int8 by channel": ("int8", (1, None), torch.float32, False),
    "fp8 in blocks": ("fp8", (48, 128), torch.float32, False),
    "fp8 by tensor": ("fp8", (None, None), torch.bfloat16, False),
    "int4": ("int4", (1, 32), torch.bfloat16, False),
    "int4 with zero points": ("int4", (1, 128), torch.float16, True),
    "mxfp4": ("mxfp4", (1, 32), torch.uint8, False),
}


def random_weight(name, outputs, inputs):
    element, block, scale_dtype, has_zero_points = FORMATS[name]
    block = block[0] or outputs, block[1] or inputs
    blocks = -(-outputs // block[0]), -(-inputs // block[1])
    values = torch.randint(256, (outputs, inputs // 2 if element.endswith("4") else inputs), dtype=torch.uint8)
    if element == "int8":
        values = values.view(torch.int8)
    elif element == "fp8":
        values = values.masked_fill(values % 128 == 127, 0).view(torch.float8_e4m3fn)
    scales = torch.randint(118, 124, blocks) if element == "mxfp4" else torch.randn(blocks) / 200
    zero_points = torch.randint(17, blocks, dtype=torch.uint8) if has_zero_points else None  # GPTQ's reach 16
    return QuantizedWeight(element, values, scales.to(scale_dtype), block, zero_points)


def dequantized(weight):
    return weight.dequantize(torch.arange(weight.shape[0]))


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CpuOps(torch.float32)


@pytest.mark.parametrize(("outputs", "inputs"), [(5, 130), (4500, 2080)], ids=["ragged", "many pieces"])
@pytest.mark.parametrize("name", FORMATS)
def test_packed_weights_keep_every_bit(ops, name, outputs, inputs):
    weight, indices = random_weight(name, outputs, inputs), torch.randperm(outputs)[:500].int()
    linear = ops.quantized_linear(weight)
    assert torch.equal(linear.embedding(indices), dequantized(weight)[indices])
    assert not linear.embedding(torch.tensor([-1, outputs, outputs + 1000]).int()).any()


def test_a_weight_may_be_a_ranks_view_of_a_larger_one(ops):
    whole = random_weight("int4 with zero points", 100, 512)
    part = whole._replace(
        values=whole.values[:, 128:], scales=whole.scales[:, 2:], zero_points=whole.zero_points[:, 2:]
    )
    assert torch.equal(ops.quantized_linear(part).embedding(torch.arange(100).int()), dequantized(whole)[:, 256:])


@pytest.mark.parametrize("name", ["fp8 by tensor", "int4 with zero points"])
def test_a_product_matches_the_reference_with_the_same_bits_in_any_batch(ops, name):
    x, weight, bias = torch.randn(131, 300), random_weight(name, 77, 300), torch.randn(77)
    together = ops.quantized_linear(weight, bias)(x)
    torch.testing.assert_close(together.double(), reference.linear(x, dequantized(weight), bias), rtol=1e-4, atol=1e-4)
    single_threaded = CpuOps(torch.float32, colocated_workers=1000).quantized_linear(weight, bias)
    for rows in (1, 2, 3, 5, 13, 50):
        assert torch.equal(torch.cat([single_threaded(part) for part in x.split(rows)]), together)


@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_packed(ops, name):
    weight = random_weight(name, 192, 2048)
    given = sum(each.nbytes for each in (weight.values, weight.scales, weight.zero_points) if each is not None)
    assert ops.quantized_linear(weight)._panels.nbytes <= 1.04 * given


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests already run without")
def test_weights_are_read_alike_without_avx512():
    script = f"""
from {__name__} import *
from tokenyard.worker.ops.cpu.simd import PANEL
assert PANEL == 16
for name in ("fp8 in blocks", "int4 with zero points", "mxfp4"):
    test_packed_weights_keep_every_bit(CpuOps(torch.float32), name, 70, 160)
"""
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | avx2, check=True)
