import pytest
import torch

from tests.worker.ops.lora_reference import SHAPES, assert_right_and_the_same_alone
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.ops.cpu.device import PlainCpuOps


@pytest.mark.parametrize("kind", [CpuOps, PlainCpuOps])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_row_gets_its_own_adapters_term(kind, shape):
    assert_right_and_the_same_alone(kind(torch.float32), shape, 1e-5, exact=kind is CpuOps)
