import functools

import pytest
import torch

from tests.worker.checkpoints import make_checkpoint
from tests.worker.models.formats.writers import ACT_ORDER_WRITERS, SIZES, WRITERS, quantize_checkpoint


@pytest.fixture(autouse=True)
def one_thread():
    """As in a worker. On loaded cores, torch's threads spend longer waiting for each other than on such small work."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """A Llama with biases, whose sizes suit every format."""
    return make_checkpoint(tmp_path_factory.mktemp("plain"), "llama-biases", **SIZES, num_key_value_heads=2)


@pytest.fixture(scope="session")
def written(plain, tmp_path_factory):
    """Gives that model in a format, and its dequantised twin. Copy them before changing them."""

    @functools.cache
    def write(name):
        return quantize_checkpoint(plain, tmp_path_factory.mktemp("format"), (WRITERS | ACT_ORDER_WRITERS)[name])

    return write
