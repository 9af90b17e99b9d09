"""Latent attention on a CPU, as kernels and in plain torch."""

import pytest
import torch

from tests.worker.ops.latent_reference import assert_rotates_and_stores, layer_and_step
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.ops.latent import LatentShape

SHAPES = [LatentShape(3, 24, 16, 8, 10, False), LatentShape(20, 512, 128, 64, 128, True)]
CHUNKS = [(1, 1), (1, 300), (3, 130), (19, 19)]


@pytest.fixture(scope="module", params=[CpuOps, PlainCpuOps])
def ops(request):
    return request.param(torch.float32)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_queries_are_rotated_and_normalised_latents_are_stored(ops, shape):
    assert_rotates_and_stores(ops, shape, 1e-5, 1e-5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_absorbed_form_equals_the_expanded_one(ops, shape):
    attention, step, expected = layer_and_step(ops, shape, CHUNKS)
    torch.testing.assert_close(step.attend(ops, attention).double(), expected, atol=3e-5, rtol=0)


def test_the_kernels_give_a_row_of_a_prompt_the_bits_that_it_has_when_it_decodes_alone():
    ops = CpuOps(torch.float32)
    attention, step, _ = layer_and_step(ops, SHAPES[0], [(1, 7), (110, 140)])
    alone = torch.cat([step.one_row(row).attend(ops, attention) for row in range(111)])
    assert torch.equal(alone, step.attend(ops, attention))
