from functools import partial

import pytest
import torch

from tests.worker.ops import reference
from tests.worker.ops.paging import attend_in_steps, cos_sin_cache_for, planned
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.protocol.generation import NO_TOKEN
from tokenyard.worker.ops import AttentionMetadata, AttentionShape
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.ops.cpu.thread_pool import ThreadPool
from tokenyard.worker.ops.plain import pointwise
from tokenyard.worker.ops.quantization import GROUP, QuantizedWeight, quantize

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int8]
SHAPES = [AttentionShape(9, 3, 64), AttentionShape(4, 4, 24), AttentionShape(16, 1, 128)]


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CpuOps(torch.float32)


def linear_in(dtype, weight, bias=None, colocated_workers=1):
    ops = CpuOps(torch.float32 if dtype == torch.int8 else dtype, colocated_workers)
    if dtype != torch.int8:
        return ops.linear(weight, bias)
    values, scales = quantize(weight)
    return ops.quantized_linear(
        QuantizedWeight("int8", values.flatten(1)[:, : weight.shape[1]], scales, (1, GROUP)), bias
    )


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 32), (2, 5, 70), (7, 37, 19), (131, 300, 576)])
def test_linear_matches_the_reference_at_ragged_sizes(ops, dtype, rows, outputs, inputs):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    assert_close(linear_in(dtype, weight, bias)(x), reference.linear(x, reference.stored(weight, dtype), bias))


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_gives_the_weights_own_rows_and_zeros_for_others(ops, dtype):
    weight, indices = torch.randn(45, 50), torch.randperm(45).int()
    linear = linear_in(dtype, weight)
    assert torch.equal(linear.embedding(indices), reference.stored(weight, dtype)[indices])
    assert not linear.embedding(torch.tensor([-1000, -1, 45, 64, 1000]).int()).any()


def test_int8_keeps_each_weight_to_within_half_a_step_of_its_own_group(ops):
    sizes = torch.tensor([0, 1e-20, 1e-3, 1, 1e4]).repeat_interleave(32)
    weight = (torch.rand(500, 160) * 2 - 1) * sizes
    kept = linear_in(torch.int8, weight).embedding(torch.arange(500).int())
    assert ((kept - weight).abs() <= sizes / 127 * 0.503).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear_gives_a_row_the_same_bits_in_any_batch_and_on_any_threads(ops, dtype):
    x, weight = torch.randn(131, 200), torch.randn(77, 200)
    together = linear_in(dtype, weight)(x)
    single_threaded = linear_in(dtype, weight, colocated_workers=1000)
    for rows in (1, 2, 3, 5, 13, 50):
        assert torch.equal(torch.cat([single_threaded(part) for part in x.split(rows)]), together)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_few_rows_get_every_output_however_the_panels_divide_among_threads(ops, threads):
    ops.thread_pool = ThreadPool(threads)
    for outputs in range(30, 600, 64):
        x, weight, bias = torch.randn(2, 20), torch.randn(outputs, 20), torch.randn(outputs)
        assert_close(ops.linear(weight, bias)(x), reference.linear(x, weight, bias))


def test_fused_add_rms_norm_matches_the_reference_and_keeps_the_sum(ops):
    x, residual, weight = torch.randn(5, 77), torch.randn(5, 77), torch.randn(77)
    total = x + residual
    assert_close(ops.fused_add_rms_norm(x, residual, weight, 1e-5), reference.rms_norm(total, weight, 1e-5))
    assert torch.equal(residual, total)


def test_rms_norm_matches_the_reference_with_the_same_bits_for_a_slice(ops):
    x, weight = torch.randn(5, 400)[:, 100:300], torch.randn(200)
    assert_close(ops.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))
    assert torch.equal(ops.rms_norm(x, weight, 1e-5), ops.rms_norm(x.contiguous(), weight, 1e-5))


@pytest.mark.parametrize("leading", [6, 8])
def test_qk_norm_leaves_the_later_heads_alone(ops, leading):
    qkv, weight = torch.randn(5, 8, 24), torch.randn(leading, 24)
    expected = torch.cat([reference.rms_norm(qkv[:, :leading], weight, 1e-6), qkv[:, leading:]], dim=1)
    ops.qk_norm(qkv.view(5, -1), weight, 1e-6)
    assert_close(qkv, expected)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "swiglu_oai"])
def test_act_and_mul_matches_the_reference_far_from_zero_too(ops, activation):
    x = torch.randn(4, 2 * 45) * torch.tensor([0.01, 1, 10, 200])[:, None]
    assert_close(ops.act_and_mul(x, activation), pointwise.act_and_mul(x.double(), activation))


def test_soft_cap_matches_the_reference_far_from_zero_too(ops):
    x = torch.randn(4, 40_000) * torch.tensor([0, 1, 30, 1e5])[:, None]
    expected = 30 * (x.double() / 30).tanh()
    ops.soft_cap(x, 30)
    assert_close(x, expected)


def random_sequences(shape):
    return [torch.randn(length, (shape.heads + 2 * shape.kv_heads) * shape.head_size) for length in (1, 16, 49, 150)]


@pytest.mark.parametrize("window", [1000, 21, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_the_reference_on_ragged_steps_and_shuffled_blocks(ops, shape, window):
    sequences = random_sequences(shape)
    for qkv, out in zip(sequences, attend_in_steps(ops, shape, sequences, window, seed=0), strict=True):
        assert_close(out, reference.attention(qkv, shape, cos_sin_cache_for(150, shape.head_size), window))


@pytest.mark.parametrize("window", [1000, 21])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_gives_the_same_bits_however_a_sequence_is_cut(ops, shape, window):
    sequences = random_sequences(shape)
    decoded = torch.cat(attend_in_steps(ops, shape, sequences, window, seed=0, chunk_sizes=[1]))
    for seed in range(3):
        assert torch.equal(torch.cat(attend_in_steps(ops, shape, sequences, window, seed)), decoded)


@pytest.mark.parametrize("sinks", [None, torch.tensor([-200, 0, 3, 200.0])], ids=["no sinks", "sinks"])
@pytest.mark.parametrize(("head_size", "rotary_size"), [(24, 8), (512, 128)])
def test_attention_matches_the_plain_one_with_a_scale_a_partial_rotation_and_shared_kv(
    ops, head_size, rotary_size, sinks
):
    shape, qkv, queries = (
        AttentionShape(4, 2, head_size),
        torch.randn(40, 8 * head_size),
        torch.randn(40, 4 * head_size),
    )

    def two_layers(ops):
        attention, [kv] = ops.paged_attention(shape), ops.empty_kv(1, 3, 2, head_size).layers
        metadata = planned(ops, attention, range(40), [0] * 40, [[2, 0, 1]], [40])
        for each in (qkv, queries):
            attention.rotate_and_store(
                each := each.to(ops.dtype, copy=True), cos_sin_cache_for(40, rotary_size), kv, metadata
            )
            yield attention.attend(each, kv, metadata, 21, 0.11, sinks)

    for actual, expected in zip(two_layers(ops), two_layers(PlainCpuOps(torch.float64)), strict=True):
        assert_close(actual, expected)


def test_blocks_before_the_window_are_not_read(ops):
    shape, start, window = SHAPES[0], 3 * BLOCK_SIZE + 4, BLOCK_SIZE + 5
    qkv, cos_sin_cache = torch.randn(start + 20, 15 * 64), cos_sin_cache_for(start + 20, 64)
    expected = reference.attention(qkv, shape, cos_sin_cache, window)[start:]
    attention, kv = ops.paged_attention(shape), ops.empty_kv(1, 5, shape.kv_heads, shape.head_size)
    whole, last = (
        planned(ops, attention, positions, [0] * len(positions), [range(5)], [len(positions)])
        for positions in (range(len(qkv)), range(start, len(qkv)))
    )
    attention.rotate_and_store(qkv, cos_sin_cache, kv.layers[0], whole)
    kv.keys[:, :2] = kv.values[:, :2] = torch.nan
    assert_close(attention.attend(qkv[start:], kv.layers[0], last, window), expected)


@pytest.mark.parametrize(
    "settings",
    [(1, 1000, 1, 0), (0.5, 1000, 1, 0), (1.5, 7, 1, 0), (1, 1000, 0.8, 0), (1, 1000, 1, 0.1), (2, 40, 0.7, 0.05)],
)
def test_evenly_spread_samples_follow_the_cut_distribution(ops, settings):
    logits, samples = torch.randn(1000) * 2, 4000
    rows = torch.tensor([[*settings, (each + 0.5) / samples] for each in range(samples)])
    shares = ops.sample(logits.repeat(samples, 1), rows).bincount(minlength=1000) / samples
    expected = reference.distribution(logits, *settings)
    assert (shares - expected).abs().max() < 1.1 / samples
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_a_banned_token_is_not_sampled_at_either_end_of_the_range(ops, uniform):
    logits = torch.randn(1, 600)
    logits[0, :300] = logits[0, 310:] = -torch.inf
    assert ops.sample(logits, torch.tensor([[1, 600, 1, 0, uniform]]).float()).item() == (309 if uniform else 300)


def test_a_greedy_sample_takes_the_first_of_the_likeliest(ops):
    logits = torch.randn(2, 999)
    logits[0, [998]] = logits[1, [40, 700]] = 50
    assert ops.sample(logits, torch.tensor([[0, 999, 1, 0, 0.9]] * 2)).tolist() == [998, 40]


@pytest.mark.parametrize("ops_class", [CpuOps, PlainCpuOps])
@pytest.mark.parametrize("cuts", [(0, 999, 1, 0), (1, 40, 0.5, 0)])
def test_one_logit_that_is_nan_or_infinite_leaves_its_row_with_no_token(ops_class, cuts):
    logits = torch.zeros(5, 999)
    logits[:, 7] = 50
    logits[0, 0], logits[1, 500], logits[2, 998], logits[3, 3] = torch.nan, torch.inf, torch.nan, -torch.inf
    tokens = ops_class(torch.float32).sample(logits, torch.tensor([[*cuts, 0.5]] * 5))
    assert tokens.tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 7, 7]


def test_a_captured_function_follows_its_inputs_through_kernels_and_torch_alike(ops):
    linear, table = ops.linear(torch.randn(38, 16), torch.randn(38)), torch.randn(9, 16)
    indices, seen = torch.tensor([1, 2]), torch.zeros(9)

    def function():
        seen[indices] = 1
        x = table[indices] * seen.sum()
        return (
            ops.act_and_mul(linear(ops.fused_add_rms_norm(x, torch.zeros_like(x), table[0], 1e-5)), "silu") + x[:, :1]
        )

    replay = ops.capture(function)
    for rows in ([3, 4], [8, 0]):
        indices.copy_(torch.tensor(rows))
        assert torch.equal(replay(), function())


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x.add_(1)], ids=["kernels", "and torch"])
def test_captured_functions_share_their_buffers_and_stay_right(ops, between):
    linear, inputs = ops.linear(torch.randn(64, 64) / 8), [torch.randn(3, 64), torch.randn(4, 64)]

    def deep(x):
        for _ in range(50):
            x = between(linear(x))
            addresses.add(x.data_ptr())
        return x

    addresses = set()
    replays = [ops.capture(partial(deep, x)) for x in inputs]
    for replay in replays:
        replay()
    assert len(addresses) <= 4
    for x, replay in zip(inputs * 2, replays * 2, strict=True):
        x.normal_()
        assert torch.equal(replay(), deep(x))


def test_tiles_are_found_from_the_rows_themselves(ops):
    """Rows with one request index are not a tile unless their positions follow on, as those of padding do not."""
    shape, ints = SHAPES[0], partial(torch.tensor, dtype=torch.int32)
    qkv, cos_sin_cache = torch.randn(9, 15 * 64), cos_sin_cache_for(9, 64)
    positions, req_indices = ints([*range(7), 0, 0]), ints([0] * 7 + [1, 1])
    qkv[8] = qkv[7]
    expected = [reference.attention(part, shape, cos_sin_cache, 100) for part in qkv.split([7, 1, 1])]
    attention, [kv] = ops.paged_attention(shape), ops.empty_kv(1, 2, shape.kv_heads, shape.head_size).layers
    metadata = AttentionMetadata(positions, req_indices, ints([[0], [1]]), ints([]))
    attention.rotate_and_store(qkv, cos_sin_cache, kv, metadata)
    assert_close(attention.attend(qkv, kv, metadata, 100), torch.cat(expected))
