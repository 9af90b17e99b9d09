"""The 4-bit copy of a model is what compressed-tensors itself would write."""

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.worker.checkpoints import make_checkpoint
from tests.worker.models.formats.writers import SIZES, WRITERS, quantize_checkpoint
from tokenyard.bench.int4_model import save_int4_model
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.models.formats.registry import read_format


def test_the_copy_has_the_librarys_tensors(tmp_path):
    source = make_checkpoint(tmp_path / "source", **SIZES, num_hidden_layers=1)
    expected, _ = quantize_checkpoint(source, tmp_path, WRITERS["compressed-tensors W4A16"])
    save_int4_model(source, copy := tmp_path / "copy", 128)
    assert_close(load_file(copy / "model.safetensors"), load_file(expected / "model.safetensors"), rtol=0, atol=0)
    [ours], [theirs] = (read_format(each).config_groups.values() for each in (copy, expected))
    assert ours.weights == theirs.weights and (copy / "tokenizer.json").exists()
    with pytest.raises(SetupError, match="--group-size has to divide"):
        save_int4_model(source, tmp_path / "other", 96)
