import pytest
import torch

from tests.worker.ops import reference
from tests.worker.ops.paging import attend_in_steps, cos_sin_cache_for
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.worker.ops import AttentionMetadata, AttentionShape
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.ops.cuda.tiling import splits_for

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture
def half_ops(device, half):
    return CudaOps(device, half, 1)


@pytest.fixture(params=["half", "float32"])
def ops(request, device, half):
    return CudaOps(device, half if request.param == "half" else torch.float32, 1)


def randn(ops, *shape):
    return torch.randn(shape).to(ops.device, ops.dtype)


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=tolerance, atol=tolerance)


def test_a_linear_multiplies_and_gives_back_its_own_rows(ops):
    x, weight, bias = randn(ops, 7, 19), randn(ops, 37, 19) / 4, randn(ops, 37)
    linear, indices = ops.linear(weight.cpu().float(), bias.cpu().float()), torch.randperm(37).int().to(ops.device)
    assert_close(linear(x), reference.linear(x, weight, bias))
    assert torch.equal(linear.embedding(indices), weight[indices])
    assert not linear.embedding(torch.tensor([-1, 37], device=ops.device)).any()


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 32), (19, 37, 19), (70, 40, 100)])
def test_an_int8_linear_has_the_weights_that_a_cpu_would_keep(ops, rows, outputs, inputs):
    x, weight, bias = randn(ops, rows, inputs), torch.randn(outputs, inputs) / 8, randn(ops, outputs)
    linear = ops.int8_linear(weight, bias.cpu())
    kept, indices = reference.stored(weight, torch.int8).to(ops.device), torch.randperm(outputs).int().to(ops.device)
    assert_close(linear(x), reference.linear(x, kept, bias))
    assert_close(linear.embedding(indices), kept[indices])
    assert not linear.embedding(torch.tensor([-1, outputs], device=ops.device)).any()


@pytest.mark.parametrize("width", [77, 5120])
def test_fused_add_rms_norm_matches_the_reference_and_keeps_the_sum(ops, width):
    x, residual, weight = 300 * randn(ops, 3, width), randn(ops, 3, width), randn(ops, width)  # squares overflow fp16
    total = x + residual
    assert_close(ops.fused_add_rms_norm(x, residual, weight, 1e-5), reference.rms_norm(total, weight, 1e-5))
    assert torch.equal(residual, total)


@pytest.mark.parametrize("size", [24, 128])
def test_qk_norm_leaves_the_values_alone(ops, size):
    qkv, weight = randn(ops, 3, 14, size), randn(ops, 11, size)
    normed, values = reference.rms_norm(qkv[:, :11], weight, 1e-6), qkv[:, 11:].clone()
    ops.qk_norm(qkv.view(3, -1), weight, 1e-6)
    assert_close(qkv[:, :11], normed)
    assert torch.equal(qkv[:, 11:], values)


@pytest.mark.parametrize("width", [45, 3072 + 16])
def test_silu_and_mul_matches_the_reference_far_from_zero_too(ops, width):
    x = randn(ops, 4, 2 * width) * ops.upload(torch.tensor([[0.01], [1], [10], [50]]).numpy()).to(ops.dtype)
    assert_close(ops.silu_and_mul(x), reference.silu_and_mul(x))


def assert_attends(ops, shape, lengths, window, **cutting):
    width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    sequences = [randn(ops, length, width).cpu() for length in lengths]
    cos_sin_cache = cos_sin_cache_for(max(lengths), shape.head_size)
    for qkv, out in zip(sequences, attend_in_steps(ops, shape, sequences, window, seed=0, **cutting), strict=True):
        assert_close(out, reference.attention(qkv, shape, cos_sin_cache, window))


@pytest.mark.parametrize("window", [1000, 21])
def test_attention_matches_the_reference_on_ragged_steps_and_shuffled_blocks(ops, window):
    assert_attends(ops, AttentionShape(4, 2, 32), [1, 17, 70], window, chunk_sizes=(1, 7, 33, 70))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "window"),
    [
        (4, 2, 16, 1),
        (2, 2, 24, 1000),
        (9, 3, 64, 50),
        (7, 1, 80, 1000),
        (2, 1, 96, 21),
        (4, 1, 128, 1000),
        (20, 1, 128, 70),
        (2, 1, 256, 1000),
    ],
)
def test_attention_takes_any_grouping_and_head_size(half_ops, heads, kv_heads, head_size, window):
    assert_attends(half_ops, AttentionShape(heads, kv_heads, head_size), [3, 100], window)


def last_token_of(ops, kv, shape, length, blocks, window):
    """Random KV goes straight into `blocks`. Gives the kernel's answer for one more token, and the reference's."""
    qkv, unrotated = randn(ops, length, 4 * shape.head_size), torch.zeros(length, 2, shape.head_size // 2)
    unrotated[:, 0] = 1
    positions = torch.arange(length, dtype=torch.int32, device=ops.device)
    table = torch.tensor([blocks], dtype=torch.int32, device=ops.device)
    whole = AttentionMetadata(positions, positions * 0, table[0, positions // BLOCK_SIZE], positions[:2], 0, table)
    kv.keys[0, blocks] = kv.values[0, blocks] = torch.nan
    attention, [layer] = ops.paged_attention(shape), kv.layers
    attention.rotate_and_store(qkv, unrotated.to(ops.device), layer, whole)
    last = whole._replace(positions=positions[-1:], num_decodes=1)
    expected = reference.attention(qkv.cpu(), shape, unrotated, window)[-1:]
    return attention.attend(qkv[-1:], layer, last, window), expected


@pytest.mark.parametrize("window", [1000, 70])
def test_a_long_context_is_split_across_programs_and_merged(half_ops, device, window):
    shape = AttentionShape(2, 1, 64)
    assert splits_for(1, device.properties) > 150 / 64  # so some parts are empty
    kv = half_ops.empty_kv(1, 10, 1, 64)
    assert_close(*last_token_of(half_ops, kv, shape, 150, torch.randperm(10).tolist(), window))


def test_a_batch_that_fills_the_card_is_not_split(half_ops, device):
    rows = 4 * device.properties.num_sms
    assert splits_for(rows * 2, device.properties) == 1
    assert_attends(half_ops, AttentionShape(4, 2, 32), [3] * rows, 1000, chunk_sizes=[1])


@pytest.mark.slow
def test_blocks_past_two_billion_elements_are_reached(half_ops):
    shape = AttentionShape(2, 1, 64)
    blocks = 2**31 // (BLOCK_SIZE * 64) + 2
    kv = half_ops.empty_kv(1, blocks, 1, 64)  # 8 GiB, of which the host maps only the pages that are touched
    assert_close(*last_token_of(half_ops, kv, shape, 40, [blocks - 1, 0, blocks - 2], 1000))
