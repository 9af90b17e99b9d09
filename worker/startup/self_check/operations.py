"""Compares each kernel with its operation in plain torch, on the card and at a model's shapes."""

from collections.abc import Callable
from functools import partial
from operator import call

import numpy as np
import torch
from torch import Tensor

from ...ops import LayerKV, Ops
from ...ops.cuda.attention import FIXED_SPAN, CudaAttention
from ...ops.cuda.gated_delta import ROWS_PER_CHUNKED_RUN
from ...ops.cuda.latent import CudaLatentAttention
from ...ops.cuda.product import ROW_CLASSES
from ...ops.lora import NO_ADAPTER, TILE_ROWS
from ...ops.plain.attention import from_cached
from ...ops.plain.sample import perturbed_logits
from .delta_steps import EVERY_KIND, DeltaChunk, DeltaStep, random_delta
from .latent_step import LatentStep, random_latent_attention
from .lora_step import LoraStep
from .subject import LIBRARY_KERNELS, Subject
from .uses import (
    ActivationUse,
    AttentionUse,
    DeltaUse,
    ExpertsUse,
    GateUse,
    LatentUse,
    LinearUse,
    LoraUse,
    NormUse,
    RouterUse,
    SoftCapUse,
)
from .workloads import (
    NO_WINDOW,
    AttentionStep,
    randn,
    random_choices,
    random_experts,
    random_linear,
    random_router,
)

_ROWS, _EPS = 5, 1e-6
_EXACT_ROWS = 128  # whose bits are compared between the smallest tiling and the largest
_LONE_ROWS = 2, 5, 24, 25, 94  # of `_mixed_chunks`, whose bits are compared with those that they have alone
_FP8_ROW_ERROR = 0.06
_CUTS = [(0, 0, 1, 0), (1, 0, 1, 0), (4, 7, 1, 0), (3, 0, 0.3, 0), (2, 0, 1, 0.3), (4, 40, 0.5, 0.05)]
"""Temperature, top_k (0 for all), top_p and min_p. At these temperatures, a cut that is missed changes the token."""


class Mismatch(Exception):
    """A kernel's result is wrong. The message says how, as a clause."""


def compare(result: Tensor, expected: Tensor, dtype: torch.dtype, stages: int = 1) -> None:
    """Raises if a number is further off than rounding to `dtype` explains, for its own size and that of its row.

    Errors add up over the `stages` of a result, such as an expert's two products.
    """
    allowed = max(4 * stages * torch.finfo(dtype).eps, 1e-4) if dtype.itemsize > 1 else torch.finfo(dtype).eps
    result, expected = result.float(), expected.float()
    scale = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt() + 1e-30  # for a row of zeros
    if not (error := float(((result - expected).abs() / scale).max())) <= allowed:
        raise Mismatch(
            f"it differs from plain torch by {error:.2g} of a result's size, and rounding explains {allowed:.2g}"
        )


def compare_bits(alone: Tensor, in_crowd: Tensor) -> None:
    if not torch.equal(alone, in_crowd):
        raise Mismatch("it gives a row other bits alone than in a crowd")


def check_operation(name: str, ops: Ops, plain: Ops, subject: Subject) -> None:
    """Raises unless `ops` agree with the `plain` ones on each use of this operation."""
    if name == "sample":
        _sample(ops, subject)
    elif name == "log_softmax":
        logits = 4 * randn(ops, _ROWS, subject.vocab_size).float()
        compare(ops.log_softmax(logits.clone()), plain.log_softmax(logits), torch.float32)
    for use in (use for use in subject.uses if use.operation == name):
        match use:
            case NormUse():
                _norm(ops, plain, use)
            case ActivationUse():
                x = 4 * randn(ops, _ROWS, use.width)
                compare(ops.act_and_mul(x, use.activation), plain.act_and_mul(x, use.activation), ops.dtype)
            case GateUse():
                x, gates = randn(ops, _ROWS, use.width), 4 * randn(ops, _ROWS, use.gates)
                plain.sigmoid_gate(expected := x.clone(), gates)
                ops.sigmoid_gate(x, gates)
                compare(x, expected, ops.dtype)
            case SoftCapUse():
                x = use.cap * randn(ops, _ROWS, use.width)
                plain.soft_cap(expected := x.clone(), use.cap)
                ops.soft_cap(x, use.cap)
                compare(x, expected, ops.dtype)
            case AttentionUse():
                _paged_attention(ops, plain, use, subject.reproducible)
            case LatentUse():
                _latent_attention(ops, plain, use, subject.reproducible)
            case DeltaUse():
                _gated_delta(ops, plain, use, subject.reproducible)
            case LinearUse():
                _linear(ops, plain, use, subject.reproducible)
            case LoraUse():
                _lora(ops, plain, use, subject.reproducible)
            case RouterUse():
                _router(ops, plain, use, subject.reproducible)
            case ExpertsUse():
                _experts(ops, plain, use, subject.reproducible)


def _norm(ops: Ops, plain: Ops, use: NormUse) -> None:
    """Compares the inputs afterwards, since two of the norms work in place, and the result if there is one."""
    inputs = randn(ops, 2 if use.operation == "fused_add_rms_norm" else 1, _ROWS, use.width)
    weight = torch.randn(use.weight_shape, dtype=getattr(torch, use.weight_type), device=ops.device)
    ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
    result, expected = (getattr(each, use.operation)(*xs, weight, _EPS) for each, xs in [(ops, ours), (plain, theirs)])
    compare(torch.cat(ours), torch.cat(theirs), ops.dtype)
    if expected is not None:
        compare(result, expected, ops.dtype)


def _mixed_chunks() -> list[tuple[int, int]]:
    """A step of decodes, drafts and prefills, whose contexts end within a block, a tile of keys and a span."""
    return [(1, 1), (1, 18), (1, 4 * FIXED_SPAN + 70), (3, FIXED_SPAN + 1), (19, 19), (70, FIXED_SPAN + 30)]


def _random_cos_sin_cache(ops: Ops, positions: int, rotary_size: int) -> Tensor:
    angles = torch.randn(positions, rotary_size // 2, device=ops.device)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def _paged_attention(ops: Ops, plain_ops: Ops, use: AttentionUse, reproducible: bool) -> None:
    step = AttentionStep.of(ops, use, _mixed_chunks())
    attention, plain = ops.paged_attention(use.shape), plain_ops.paged_attention(use.shape)
    cos_sin_cache = _random_cos_sin_cache(ops, int(step.positions.max()) + 1, use.rotary_size)
    plain_qkv, plain_kv = step.qkv.clone(), LayerKV(*(cache.clone() for cache in step.kv))
    plain.rotate_and_store(plain_qkv, cos_sin_cache, plain_kv, step.metadata(ops, plain))
    attention.rotate_and_store(step.qkv, cos_sin_cache, step.kv, step.metadata(ops, attention))
    compare(step.qkv, plain_qkv, ops.dtype)
    for cache, plain_cache in zip(step.kv, plain_kv, strict=True):
        compare(from_cached(cache).nan_to_num(1), from_cached(plain_cache).nan_to_num(1), ops.kv_dtype)
    assert isinstance(attention, CudaAttention)
    sinks = 3 + torch.randn(use.shape.heads, device=ops.device) if use.sinks else None
    options = NO_WINDOW, use.scale, sinks
    compare(step.attend(ops, attention, *options), step.attend(ops, plain, *options), ops.dtype)
    attention.max_grid_height = 2
    for window in (NO_WINDOW, 200):
        step.spoil_before(window)
        options = window, use.scale, sinks
        compare(out := step.attend(ops, attention, *options), step.attend(ops, plain, *options), ops.dtype)
        for row in _LONE_ROWS if reproducible else ():
            compare_bits(step.one_row(row).attend(ops, attention, *options)[0], out[row])


def _latent_attention(ops: Ops, plain_ops: Ops, use: LatentUse, reproducible: bool) -> None:
    """Checks latent attention. For `varlen_attn`, the prompts take the expanded form and a graph replays the step."""
    shape = use.shape
    attention, plain = (random_latent_attention(each, shape) for each in (ops, plain_ops))
    step = LatentStep.random(ops, shape, _mixed_chunks())
    if isinstance(attention, CudaLatentAttention):  # it is not, if its own check has failed
        attention.least_expanded_rows = len(step.positions)
    metadata = step.metadata(ops, attention)
    inputs = randn(ops, len(step.positions), shape.cached_size), 1 + randn(ops, shape.latent_size) / 4
    cos_sin_cache = _random_cos_sin_cache(ops, int(step.positions.max()) + 1, shape.rotary_size)
    plain_queries, plain_cache = step.queries.clone(), step.cache.clone()
    plain.rotate_and_store(plain_queries, *inputs, cos_sin_cache, plain_cache, metadata)
    attention.rotate_and_store(step.queries, *inputs, cos_sin_cache, step.cache, metadata)
    compare(step.queries, plain_queries, ops.dtype)
    compare(from_cached(step.cache).nan_to_num(1), from_cached(plain_cache).nan_to_num(1), ops.kv_dtype)

    attend, expected = (
        partial(attention.attend, step.queries, step.cache, metadata, step.scale),
        step.attend(ops, plain),
    )
    compare(attend(), expected, ops.dtype, stages=2)
    if isinstance(attention, CudaLatentAttention):
        attention.max_grid_height = 2
    compare(out := attend(), expected, ops.dtype, stages=2)
    for row in _LONE_ROWS if reproducible else ():
        compare_bits(step.one_row(row).attend(ops, attention)[0], out[row])
    if use.operation in LIBRARY_KERNELS and ops.graph_sizes:
        compare(ops.capture(partial(call, attend))(), expected, ops.dtype, stages=2)


def _gated_delta(ops: Ops, plain_ops: Ops, use: DeltaUse, reproducible: bool) -> None:
    """Compares the results and every slot. The chunked form gets two prompts, and room for a third, in a graph."""
    delta, plain = (random_delta(each, use.shape) for each in (ops, plain_ops))
    is_chunked, rows = use.operation in LIBRARY_KERNELS, ROWS_PER_CHUNKED_RUN
    prompts = [DeltaChunk(rows + 9, "snapshot", (3, rows)), DeltaChunk(rows // 2 + 1, "zeros")] if is_chunked else []
    step = DeltaStep.random(ops, use.shape, [*EVERY_KIND, *prompts], padding=2 * rows if is_chunked else 3)
    before, plain_step = step.with_own_state(), step.with_own_state()
    run: Callable[[], Tensor] = partial(delta, *step.arguments(ops, delta))
    if is_chunked and ops.graph_sizes:
        run = ops.capture(partial(call, run))
        for tensor, first in zip(step.state, before.state, strict=True):  # capturing has run the step
            tensor.copy_(first)
    out, stages = run()[: step.counts.sum()], 4 if is_chunked else 2
    compare(out, plain_step.run(plain_ops, plain), ops.dtype, stages)
    for ours, expected in zip(step.state, plain_step.state, strict=True):
        compare(ours.flatten(1).nan_to_num(1), expected.flatten(1).nan_to_num(1), ops.dtype, stages)
    if reproducible:
        last = len(step.counts) - 1
        compare_bits(before.run_alone(ops, delta, last), out[-step.counts[last] :])


def _batch_sizes() -> list[int]:
    """One row, a full tile, and a few more than each class holds, so that every tiling is tried with a partial tile."""
    return [1, ROW_CLASSES[0], *(rows + 4 for rows in ROW_CLASSES[:-1])]


def _compare_batches(
    ops: Ops,
    operation: str,
    ours: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: tuple[Tensor, ...],
    compare_results: Callable[[Tensor, Tensor], None],
    reproducible: bool,
) -> None:
    """Tries a product on the last rows of its inputs, in each of the `_batch_sizes`."""
    whole = ours(*inputs)
    for rows in _batch_sizes():
        crowd = [each[-rows:].clone() for each in inputs]
        compare_results(y := ours(*crowd), expected := plain(*crowd))
        if reproducible:
            compare_bits(y, whole[-rows:])
    if reproducible:  # rounding to 16 bits hides most changes in the order of a sum, so it takes many rows to show one
        pieces = zip(*(torch.split(each[-_EXACT_ROWS:], ROW_CLASSES[0]) for each in inputs), strict=True)
        compare_bits(torch.cat([ours(*(each.clone() for each in piece)) for piece in pieces]), whole[-_EXACT_ROWS:])
    if operation in LIBRARY_KERNELS and ops.graph_sizes:  # the check of graphs has no step large enough to reach these
        compare_results(ops.capture(partial(call, ours, *crowd))(), expected)


def _linear(ops: Ops, plain_ops: Ops, use: LinearUse, reproducible: bool) -> None:
    linear, plain = (random_linear(each, use.matrix) for each in (ops, plain_ops))
    x = randn(ops, _batch_sizes()[-1], use.matrix.inputs)
    dtype = torch.bfloat16 if use.matrix.fp8_activations else ops.dtype  # FP8 products are added with few bits
    _compare_batches(ops, use.operation, linear, plain, (x,), partial(compare, dtype=dtype), reproducible)


def _lora(ops: Ops, plain: Ops, use: LoraUse, reproducible: bool) -> None:
    """The ranks are none, part of a block and several blocks. One adapter's rows fill more than a tile."""
    step = LoraStep.random(ops, use.shape, [5, 40, 0], [1, 0, NO_ADAPTER, 2, *[1] * TILE_ROWS, 0])
    compare(y := step.run(ops), step.run(plain), ops.dtype, stages=2)
    for row in (0, 1, TILE_ROWS + 3) if reproducible else ():
        compare_bits(step.one_row(ops, row).run(ops)[0], y[row])


def _router(ops: Ops, plain_ops: Ops, use: RouterUse, reproducible: bool) -> None:
    router, plain = (random_router(each, use.matrix, use.weight_type, use.routing) for each in (ops, plain_ops))
    x = randn(ops, ROW_CLASSES[0] + 4, use.matrix.inputs)
    (expert_ids, weights), (plain_ids, plain_weights) = router(x), plain(x)
    agree = (expert_ids == plain_ids).all(1)
    if (~agree).sum() > 1:  # one row may have a near tie
        raise Mismatch("it chooses other experts than plain torch does")
    compare(weights[agree], plain_weights[agree], torch.float32)
    if reproducible:
        compare_bits(router(x[-1:].clone())[1], weights[-1:])


def _experts(ops: Ops, plain_ops: Ops, use: ExpertsUse, reproducible: bool) -> None:
    """Expert 0 is another rank's. Most rows choose expert 1, so that it fills several tiles, as in a large step."""
    weights = range(1, 1 + use.held), use.gate_up, use.down, use.activation
    experts, plain = random_experts(ops, *weights), random_experts(plain_ops, *weights)
    rows = _batch_sizes()[-1]
    inputs = randn(ops, rows, use.gate_up.inputs), *random_choices(ops, rows, 1 + use.held, use.top_k, favourite=1)
    compare_results = _compare_rows if use.down.fp8_activations else partial(compare, dtype=ops.dtype, stages=2)
    _compare_batches(ops, use.operation, experts, plain, inputs, compare_results, reproducible)


def _compare_rows(result: Tensor, expected: Tensor) -> None:
    """Compares rows by their norms, since rounding a computed activation to FP8 can magnify one number's error."""
    errors = (result.float() - expected.float()).norm(dim=1) / (expected.float().norm(dim=1) + 1e-30)
    if not (error := float(errors.max())) <= _FP8_ROW_ERROR:
        raise Mismatch(
            f"it differs from plain torch by {error:.2g} of a row's size, and rounding explains {_FP8_ROW_ERROR}"
        )


def _sample(ops: Ops, subject: Subject) -> None:
    """Tries each kind of cut, on logits of both the types that a step may have."""
    vocab_size, rows = subject.vocab_size, np.arange(len(_CUTS), dtype=np.int32)
    cuts = np.array([(t, min(top_k or vocab_size, vocab_size), *rest) for t, top_k, *rest in _CUTS], np.float32)
    for position, dtype in enumerate([ops.dtype, torch.float32]):
        settings = ops.upload(np.concatenate([cuts, ops.noise(1)(0 * rows, rows + position * len(rows))], 1))
        logits = 3 * torch.randn(len(rows), vocab_size, dtype=dtype, device=ops.device)
        scores = torch.where(settings[:, :1] == 0, logits, perturbed_logits(logits, settings))
        tokens = ops.sample(logits.clone(), settings).long()
        if not (scores.gather(1, tokens[:, None])[:, 0] >= scores.amax(1) - 1e-3).all():
            raise Mismatch("it samples other tokens than plain torch does")
