from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.worker.ops import reference
from tests.worker.ops.paging import attend_in_steps, cos_sin_cache_for, planned
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.worker.ops import AttentionShape
from tokenyard.worker.ops.arrays import count_up_to
from tokenyard.worker.ops.cuda import attention as cuda_attention
from tokenyard.worker.ops.cuda.device import DeviceProperties
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.ops.cuda.tiling import Launcher
from tokenyard.worker.ops.plain.attention import FP8, PlainAttention, from_cached, to_cached
from tokenyard.worker.startup.self_check.workloads import AttentionStep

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


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(7, 37, 19), (130, 140, 100), (1100, 8, 64)])
def test_a_reproducible_linear_gives_a_row_the_same_bits_in_any_batch(device, half, rows, outputs, inputs):
    ops = CudaOps(device, half, 1, reproducible=True)
    x, weight, bias = randn(ops, rows, inputs), randn(ops, outputs, inputs) / 8, randn(ops, outputs)
    linear = ops.linear(weight, bias)
    assert_close(y := linear(x), reference.linear(x, weight, bias))
    assert torch.equal(linear(x[-1:].clone()), y[-1:])


@pytest.mark.parametrize("vocab_size", [211, 9001])
def test_a_reproducible_log_softmax_matches_torchs_with_banned_tokens_too(device, half, vocab_size):
    logits = 5 * torch.randn(3, vocab_size, device=device.place)
    logits[1, 5:] = -torch.inf
    assert_close(CudaOps(device, half, 1, reproducible=True).log_softmax(logits), logits.double().log_softmax(1))


@pytest.mark.parametrize("width", [77, 5120])
def test_fused_add_rms_norm_matches_the_reference_and_keeps_the_sum(ops, width):
    x, residual, weight = 300 * randn(ops, 3, width), randn(ops, 3, width), randn(ops, width)  # squares overflow fp16
    total = x + residual
    assert_close(ops.fused_add_rms_norm(x, residual, weight, 1e-5), reference.rms_norm(total, weight, 1e-5))
    assert torch.equal(residual, total)


def test_rms_norm_takes_a_weight_in_float32_and_leaves_its_input_alone(ops):
    x, weight = randn(ops, 3, 100)[:, :77], torch.randn(77, device=ops.device)
    before = x.clone()
    assert_close(ops.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))
    assert torch.equal(x, before)


def test_soft_cap_matches_tanh_near_zero_and_far_from_it(ops):
    whole = randn(ops, 4, 1100) * torch.tensor([[0.01], [1], [30], [3000]]).to(ops.device, ops.dtype)
    x, rest = whole[:, :1090], whole[:, 1090:].clone()
    expected = 30 * (x.double() / 30).tanh()
    ops.soft_cap(x, 30)
    assert_close(x, expected)
    assert torch.equal(whole[:, 1090:], rest)


@pytest.mark.parametrize("size", [24, 128, 512])
def test_qk_norm_leaves_the_values_alone(ops, size):
    qkv, weight = randn(ops, 3, 14, size), torch.randn(11, size, device=ops.device)
    normed, values = reference.rms_norm(qkv[:, :11], weight, 1e-6), qkv[:, 11:].clone()
    ops.qk_norm(qkv.view(3, -1), weight, 1e-6)
    assert_close(qkv[:, :11], normed)
    assert torch.equal(qkv[:, 11:], values)


@pytest.mark.parametrize(("activation", "width"), [("silu", 3072 + 16), ("gelu_tanh", 45), ("swiglu_oai", 45)])
def test_act_and_mul_matches_the_reference_far_from_zero_too(ops, activation, width):
    x = randn(ops, 4, 2 * width) * ops.upload(torch.tensor([[0.01], [1], [10], [50]]).numpy()).to(ops.dtype)
    assert_close(ops.act_and_mul(x, activation), reference.act_and_mul(x, activation))


def assert_attends(ops, shape, lengths, window, scale=None, sinks=None, rotary_size=None, **cutting):
    width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    sequences = [randn(ops, length, width).cpu() for length in lengths]
    cos_sin_cache = cos_sin_cache_for(max(lengths), rotary_size or shape.head_size)
    options = {"scale": scale, "sinks": sinks, "rotary_size": rotary_size, "spoil": True}
    outputs = attend_in_steps(ops, shape, sequences, window, seed=0, **options, **cutting)
    for qkv, out in zip(sequences, outputs, strict=True):
        assert_close(out, reference.attention(qkv, shape, cos_sin_cache, window, scale, sinks))


def test_attention_takes_a_scale_sinks_and_a_partial_rotary_embedding(half_ops):
    sinks = torch.tensor([-3, 0, 2, 30.0], device=half_ops.device)
    assert_attends(half_ops, AttentionShape(4, 2, 32), [2, 45], 21, 0.3, sinks, rotary_size=12, chunk_sizes=(1, 20))


def test_a_layer_with_only_queries_reads_anothers_kv_and_stores_nothing(half_ops):
    shape, cos_sin_cache = AttentionShape(2, 1, 32), cos_sin_cache_for(40, 32).to(half_ops.device)
    whole, attention = AttentionStep.random(half_ops, shape, [(1, 40), (10, 20)]), half_ops.paged_attention(shape)
    queries = whole._replace(qkv=whole.qkv[:, :64].contiguous())
    attention.rotate_and_store(whole.qkv, cos_sin_cache, whole.kv, metadata := whole.metadata(half_ops, attention))
    stored = torch.stack(whole.kv)
    attention.rotate_and_store(queries.qkv, cos_sin_cache, whole.kv, metadata)
    assert torch.equal(torch.stack(whole.kv).nan_to_num(), stored.nan_to_num())
    assert torch.equal(queries.attend(half_ops, attention), whole.attend(half_ops, attention))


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
        (2, 1, 512, 40),
    ],
)
def test_attention_takes_any_grouping_and_head_size(half_ops, heads, kv_heads, head_size, window):
    assert_attends(half_ops, AttentionShape(heads, kv_heads, head_size), [3, 100], window)


def last_token_of(ops, kv, shape, length, blocks, window):
    """Random KV goes straight into `blocks`. Gives the kernel's answer for one more token, and the reference's."""
    qkv, unrotated = randn(ops, length, 4 * shape.head_size), torch.zeros(length, 2, shape.head_size // 2)
    unrotated[:, 0] = 1
    kv.keys[0, blocks] = kv.values[0, blocks] = torch.nan
    attention, [layer] = ops.paged_attention(shape), kv.layers
    whole = planned(ops, attention, range(length), [0] * length, [blocks], [length])
    attention.rotate_and_store(qkv, unrotated.to(ops.device), layer, whole)
    last = planned(ops, attention, [length - 1], [0], [blocks], [1])
    expected = reference.attention(qkv.cpu(), shape, unrotated, window)[-1:]
    return attention.attend(qkv[-1:], layer, last, window), expected


def plan_for(attention, chunks):
    """The tiles and the items of a plan, and its span. A chunk is a number of rows, and a length with them."""
    counts, ends = np.array(chunks, np.int32).T
    num_tiles, num_items, _, span, *rest = attention.plan(counts, count_up_to(ends, counts)).tolist()
    assert 4 + len(rest) <= attention.max_plan_size(counts.sum())
    pairs = list(pairwise(rest))
    return pairs[: 2 * num_tiles : 2], pairs[len(rest) - 2 * num_items :: 2], span


@pytest.mark.parametrize("window", [1000, 70])
def test_a_long_context_is_split_across_programs_and_merged(half_ops, window):
    shape = AttentionShape(2, 1, 64)
    assert len(plan_for(half_ops.paged_attention(shape), [(1, 300)])[1]) == 3  # with a window, one is empty
    kv = half_ops.empty_kv(1, 19, 1, 64)
    assert_close(*last_token_of(half_ops, kv, shape, 300, torch.randperm(19).tolist(), window))


def test_a_batch_of_short_contexts_is_not_split(half_ops, device):
    rows, shape = 4 * device.properties.num_sms, AttentionShape(4, 2, 32)
    assert len(plan_for(half_ops.paged_attention(shape), [(1, 3)] * rows)[1]) == rows
    assert_attends(half_ops, shape, [3] * rows, 1000, chunk_sizes=[1])


@pytest.mark.parametrize("reproducible", [False, True])
def test_one_long_context_in_a_large_batch_is_cut_into_spans_like_the_rest(reproducible):
    h100, shape = DeviceProperties("H100", 90, 132, 80 << 30), AttentionShape(32, 8, 128)
    attention = cuda_attention.CudaAttention(shape, torch.bfloat16, FP8, h100, reproducible, Launcher())
    tiles, items, span = plan_for(attention, [(1, 500)] * 127 + [(1, 30_000)])
    assert (tiles, span) == ([], 512)
    assert sorted(items) == [(row, 0) for row in range(127)] + [(127, key) for key in range(0, 30_000, 512)]


@pytest.mark.parametrize("window", [1000, 150])
def test_reproducible_attention_gives_a_row_the_same_bits_in_a_tile_and_alone(device, half, monkeypatch, window):
    monkeypatch.setattr(cuda_attention, "FIXED_SPAN", 128)
    ops, shape = CudaOps(device, half, 1, reproducible=True), AttentionShape(2, 1, 32)
    step, attention = AttentionStep.random(ops, shape, [(1, 5), (90, 400)]), ops.paged_attention(shape)
    options = window, None, None if window == 1000 else torch.tensor([3.0, 6], device=ops.device)  # with sinks
    together = step.attend(ops, attention, *options)
    assert_close(together, step.attend(ops, PlainAttention(shape), *options))
    for row in (0, 1, 10, 11, 74, 75, 90):  # either side of a tile of keys, and of a span
        assert torch.equal(step.one_row(row).attend(ops, attention, *options)[0], together[row])


def test_rows_whose_spans_do_not_fit_are_attended_as_tiles_with_the_same_bits(device, half, monkeypatch):
    monkeypatch.setattr(cuda_attention, "FIXED_SPAN", 128)
    ops, shape = CudaOps(device, half, 1, reproducible=True), AttentionShape(2, 1, 32)
    step = AttentionStep.random(ops, shape, chunks := [(1, 200), (1, 300), (1, 9)])
    roomy = ops.paged_attention(shape)
    monkeypatch.setattr(cuda_attention, "_FIXED_SPAN_PARTS", 4)
    cramped = ops.paged_attention(shape)
    assert plan_for(cramped, chunks)[0] == [(0, 1)]
    assert torch.equal(step.attend(ops, cramped), step.attend(ops, roomy))


@pytest.mark.parametrize("converts", [False, True], ids=["with integers", "with the card's instructions"])
def test_attention_reads_an_fp8_cache(device, half, monkeypatch, converts):
    monkeypatch.setattr(DeviceProperties, "converts_fp8", converts and device.properties.converts_fp8)
    ops, shape = CudaOps(device, half, 1, FP8), AttentionShape(2, 1, 32)
    step = AttentionStep.random(ops, shape, [(1, 150), (20, 90)])
    assert step.kv.keys.itemsize == 1
    assert_close(step.attend(ops, ops.paged_attention(shape)), step.attend(ops, PlainAttention(shape)))


def test_every_float16_is_stored_in_fp8_as_torch_rounds_it_and_read_back_exactly(device):
    ops, shape = CudaOps(device, torch.float16, 1, FP8), AttentionShape(1, 1, 4096)
    numbers = torch.arange(1 << 16).short().view(torch.float16).nan_to_num().view(16, 4096).to(ops.device)
    attention, [kv] = ops.paged_attention(shape), ops.empty_kv(1, 1, 1, 4096).layers
    metadata = planned(ops, attention, range(16), [0] * 16, [[0]], [16])
    attention.rotate_and_store(numbers.repeat(1, 3), cos_sin_cache_for(16, 4096).to(ops.device), kv, metadata)
    assert torch.equal(from_cached(kv.values[0, 0]), from_cached(to_cached(numbers, kv.values)))

    shape, octets = AttentionShape(1, 1, 256), torch.arange(256, device=ops.device).byte()
    step = AttentionStep.random(ops, shape, [(1, 1)])
    step.kv.values[0, 0, 0] = octets = octets.where(octets % 128 != 127, 0)  # all but the NaNs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeviceProperties, "converts_fp8", False)
        assert torch.equal(step.attend(ops, ops.paged_attention(shape))[0].float(), from_cached(octets))


@pytest.mark.slow
def test_blocks_past_two_billion_elements_are_reached(half_ops):
    shape = AttentionShape(2, 1, 64)
    blocks = 2**31 // (BLOCK_SIZE * 64) + 2
    kv = half_ops.empty_kv(1, blocks, 1, 64)  # 8 GiB, of which the host maps only the pages that are touched
    assert_close(*last_token_of(half_ops, kv, shape, 40, [blocks - 1, 0, blocks - 2], 1000))
