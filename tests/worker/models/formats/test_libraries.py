"""Layers that AutoAWQ and AutoGPTQ have packed give the products that those libraries gave."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.worker.checkpoints import edit_config
from tests.worker.models.formats.record_libraries import CONFIGS, GROUP, INPUTS, OUTPUTS, RECORDED
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.models.formats.registry import read_format
from tokenyard.worker.models.partition import Partition, Projection
from tokenyard.worker.models.tensor_parallel import Split
from tokenyard.worker.models.weight_reader import WeightReader
from tokenyard.worker.ops.cpu.device import PlainCpuOps


@pytest.mark.parametrize("name", CONFIGS)
def test_a_layer_gives_the_librarys_product(tmp_path, name):
    shutil.copy(RECORDED, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=CONFIGS[name] | {"group_size": GROUP})
    reader = WeightReader(Checkpoint(tmp_path), PlainCpuOps(torch.float32), read_format(tmp_path))
    linear = reader.linear("", Partition([Projection(name, Split.whole(OUTPUTS))], Split.whole(INPUTS)))
    expected = load_file(RECORDED)[f"{name}.product_with_identity"]
    assert expected.std() > 0.05 and torch.equal(linear(torch.eye(INPUTS)).half(), expected)
