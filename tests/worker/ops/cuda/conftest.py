"""A test that takes `device` runs on the GPU if there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tests.worker.ops.cuda.devices import HostDevice
from tokenyard.worker.ops.cuda.device import Gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=[pytest.param(Gpu, marks=pytest.mark.gpu) if torch.cuda.is_available() else HostDevice])
def device(request):
    torch.manual_seed(0)
    return request.param()


@pytest.fixture
def half(device):
    """The 16-bit type to test in. It is float16 under the interpreter, which has no bfloat16 of its own."""
    return torch.bfloat16 if isinstance(device, Gpu) and device.properties.is_modern else torch.float16
