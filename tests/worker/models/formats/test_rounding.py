"""What `--quantize` rounds, and to what. `../test_int8.py` has more of int8."""

import pytest
import torch
from safetensors.torch import load_file

from tests.worker.models.formats.test_dense import LAYER, assert_logprobs_of_twin, mlp_inputs, reader_of
from tests.worker.models.formats.writers import WRITERS, quantize_checkpoint
from tokenyard.worker.models.formats.rounding import ROUNDINGS
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.ops.quantization import quantize

CPU = torch.device("cpu")


def test_fp8_rounds_as_compressed_tensors_does_and_leaves_the_vocabulary_alone(plain, tmp_path, make_engine):
    quantized, twin = quantize_checkpoint(plain, tmp_path, WRITERS["compressed-tensors FP8_DYNAMIC"])
    ours, theirs = (reader.linear(LAYER, mlp_inputs(TPGroup())).weight for reader in _readers(plain, quantized))
    assert ours[3:] == theirs[3:] and torch.equal(ours.scales, theirs.scales)
    assert torch.equal(ours.values.float(), theirs.values.float())
    assert_logprobs_of_twin(make_engine(plain, quantize="fp8"), twin)
    stored_bytes = sum(each.nbytes for each in load_file(quantized / "model.safetensors").values())
    assert [reader.nbytes for reader in _readers(plain, quantized)] == [stored_bytes] * 2


def _readers(plain, quantized):
    return reader_of(plain, quantize="fp8"), reader_of(quantized)


def test_int8_in_pieces_is_int8_at_once():
    weight = torch.randn(3000, 90).bfloat16()
    rounded, (values, scales) = ROUNDINGS["int8"](weight, CPU), quantize(weight)
    assert torch.equal(rounded.values, values.flatten(1)[:, :90]) and torch.equal(rounded.scales, scales)


@pytest.mark.parametrize("kind", ROUNDINGS)
def test_a_row_of_zeros_and_a_row_of_the_largest_halves_stay_as_they_are(kind):
    weight = torch.tensor([[0.0], [-65504]]).expand(2, 64).half()
    restored = ROUNDINGS[kind](weight, CPU).dequantize(torch.arange(2))
    torch.testing.assert_close(restored, weight.float(), rtol=0.01, atol=0)


def test_each_way_to_hold_the_weights_has_its_own_identity(plain, make_engine):
    ways = [{}, {"quantize": "int8"}, {"quantize": "fp8"}, {"quantize": "fp8", "dtype": "bfloat16"}]
    assert len({make_engine(plain, kernels="torch", **way).card.identity for way in ways}) == len(ways)


def test_fp8_changes_nothing_in_a_checkpoint_that_is_in_fp8(written, make_engine):
    quantized, twin = written("fp8 blocks")
    engine = make_engine(quantized, kernels="torch", quantize="fp8")
    assert engine.card.identity == make_engine(quantized, kernels="torch").card.identity
    assert_logprobs_of_twin(engine, twin)
