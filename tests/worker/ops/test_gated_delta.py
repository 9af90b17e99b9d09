"""The gated delta rule and the sigmoid gate, in plain torch and as the CPU's kernels."""

import pytest
import torch

from tests.worker.ops.delta_reference import (
    SHAPES,
    assert_follows_the_equations,
    assert_same_bits_as_in_decoding,
)
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.ops.gated_delta import DeltaShape
from tokenyard.worker.startup.self_check.delta_steps import EVERY_KIND, DeltaChunk, DeltaStep, random_delta

REAL_HEADS = DeltaShape(1, 2, 128, 128, 4)  # whose matrices the kernel takes in several bands


@pytest.fixture(params=[PlainCpuOps, CpuOps])
def ops(request):
    torch.manual_seed(0)
    return request.param(torch.float32)


@pytest.mark.parametrize("shape", [*SHAPES, REAL_HEADS], ids=str)
def test_each_kind_of_chunk_follows_the_equations(ops, shape):
    chunks = [*EVERY_KIND, *[DeltaChunk(1, "in place")] * 18, DeltaChunk(150, "zeros", (3, 140))]
    assert_follows_the_equations(ops, random_delta(ops, shape), shape, DeltaStep.random(ops, shape, chunks, padding=2))


def test_gates_far_from_zero_overflow_nothing(ops):
    step = DeltaStep.random(ops, SHAPES[0], [DeltaChunk(70)])
    step.ba.mul_(300)
    assert_follows_the_equations(ops, random_delta(ops, SHAPES[0]), SHAPES[0], step, tolerance=1e-4)


@pytest.mark.parametrize("shape", [*SHAPES, REAL_HEADS], ids=str)
def test_the_kernels_give_a_prompt_the_bits_of_decoding(shape):
    ops = CpuOps(torch.float32)
    assert_same_bits_as_in_decoding(ops, random_delta(ops, shape), DeltaStep.random(ops, shape, EVERY_KIND))


@pytest.mark.parametrize("gates", [1, 37])
def test_a_gate_for_each_row_or_for_each_number(ops, gates):
    x, logits = torch.randn(5, 37), 30 * torch.randn(5, gates)
    expected = x * logits.sigmoid()
    ops.sigmoid_gate(x, logits)
    torch.testing.assert_close(x, expected)
