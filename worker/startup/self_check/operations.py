"""Compares each kernel with its operation in plain torch, on the card and at a model's shapes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...ops import LayerKV, Ops
from ...ops.cuda.attention import FIXED_SPAN, CudaAttention
from ...ops.cuda.linear import ROW_CLASSES
from ...ops.plain import pointwise
from ...ops.plain.attention import PlainAttention, from_cached
from ...ops.plain.linear import Int8Linear, PlainLinear
from ...ops.plain.sample import perturbed_logits
from .subject import Subject
from .workloads import NO_WINDOW, AttentionStep, randn

_ROWS, _EPS = 5, 1e-6
_CUTS = [(0, 0, 1, 0), (1, 0, 1, 0), (4, 7, 1, 0), (3, 0, 0.3, 0), (2, 0, 1, 0.3), (4, 40, 0.5, 0.05)]
"""Temperature, top_k (0 for all), top_p and min_p. At these temperatures, a cut that is missed changes the token."""


class Mismatch(Exception):
    """A kernel's result is wrong. The message says how, as a clause."""


def compare(result: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raises if a number is further off than rounding to `dtype` explains, for its own size and that of its row."""
    allowed = max(4 * torch.finfo(dtype).eps, 1e-4) if dtype.itemsize > 1 else torch.finfo(dtype).eps
    result, expected = result.float(), expected.float()
    scale = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt()
    if not (error := float(((result - expected).abs() / scale).max())) <= allowed:
        raise Mismatch(
            f"it differs from plain torch by {error:.2g} of a result's size, and rounding explains {allowed:.2g}"
        )


def compare_bits(alone: Tensor, in_crowd: Tensor) -> None:
    if not torch.equal(alone, in_crowd):
        raise Mismatch("it gives a row other bits alone than in a crowd")


def _fused_add_rms_norm(ops: Ops, subject: Subject) -> None:
    assert subject.layer
    x, residual = randn(ops, 2, _ROWS, subject.layer.hidden_size)
    weight, plain_residual = randn(ops, x.shape[1]), residual.clone()
    expected = pointwise.fused_add_rms_norm(x, plain_residual, weight, _EPS)
    compare(ops.fused_add_rms_norm(x, residual := residual.clone(), weight, _EPS), expected, ops.dtype)
    compare(residual, plain_residual, ops.dtype)


def _qk_norm(ops: Ops, subject: Subject) -> None:
    assert subject.layer
    heads, kv_heads, size = subject.layer.attention
    qkv, weight = randn(ops, _ROWS, (heads + 2 * kv_heads) * size), randn(ops, heads + kv_heads, size)
    pointwise.qk_norm(expected := qkv.clone(), weight, _EPS)
    ops.qk_norm(qkv, weight, _EPS)
    compare(qkv, expected, ops.dtype)


def _silu_and_mul(ops: Ops, subject: Subject) -> None:
    assert subject.layer
    x = 4 * randn(ops, _ROWS, 2 * subject.layer.intermediate_size)
    compare(ops.silu_and_mul(x), pointwise.silu_and_mul(x), ops.dtype)


def _log_softmax(ops: Ops, subject: Subject) -> None:
    logits = 4 * randn(ops, _ROWS, subject.vocab_size).float()
    compare(ops.log_softmax(logits), pointwise.log_softmax(logits), torch.float32)


def _paged_attention(ops: Ops, subject: Subject) -> None:
    """Tries a step of decodes, drafts and prefills, whose contexts end within a block, a tile of keys and a span."""
    assert subject.layer
    shape = subject.layer.attention
    chunks = [(1, 1), (1, 18), (1, 4 * FIXED_SPAN + 70), (3, FIXED_SPAN + 1), (19, 19), (70, FIXED_SPAN + 30)]
    step, attention, plain = AttentionStep.random(ops, shape, chunks), ops.paged_attention(shape), PlainAttention(shape)
    angles = torch.randn(int(step.positions.max()) + 1, shape.head_size // 2, device=ops.device)
    cos_sin_cache = torch.stack([angles.cos(), angles.sin()], dim=1)
    plain_qkv, plain_kv = step.qkv.clone(), LayerKV(*(cache.clone() for cache in step.kv))
    plain.rotate_and_store(plain_qkv, cos_sin_cache, plain_kv, step.metadata(ops, plain))
    attention.rotate_and_store(step.qkv, cos_sin_cache, step.kv, step.metadata(ops, attention))
    compare(step.qkv, plain_qkv, ops.dtype)
    for cache, plain_cache in zip(step.kv, plain_kv, strict=True):
        compare(from_cached(cache).nan_to_num(1), from_cached(plain_cache).nan_to_num(1), ops.kv_dtype)
    assert isinstance(attention, CudaAttention)
    compare(step.attend(ops, attention), step.attend(ops, plain), ops.dtype)
    attention.max_grid_height = 2
    for window in (NO_WINDOW, 200):
        compare(out := step.attend(ops, attention, window), step.attend(ops, plain, window), ops.dtype)
        for row in (2, 5, 24, 25, len(out) - 1) if subject.reproducible else ():
            compare_bits(step.one_row(row).attend(ops, attention, window)[0], out[row])


def _product(ops: Ops, subject: Subject) -> None:
    """Tries each weight with each of its tilings."""
    assert subject.layer
    for outputs, inputs in subject.layer.matrices:
        weight, x = randn(ops, outputs, inputs).mul_(inputs**-0.5), randn(ops, ROW_CLASSES[-2] + 1, inputs)
        linear = ops.int8_linear(weight) if subject.int8 else ops.linear(weight)
        plain = (Int8Linear if subject.int8 else PlainLinear)(weight, None, ops.device, ops.dtype)
        alone = linear(x[-1:].clone())
        compare(alone, plain(x[-1:]), ops.dtype)
        for rows in ROW_CLASSES[:-1]:
            crowd = x[-1 - rows :].clone()
            compare(y := linear(crowd), plain(crowd), ops.dtype)
            if subject.reproducible:
                compare_bits(alone, y[-1:])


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


OPERATION_CHECKS: dict[str, Callable[[Ops, Subject], None]] = {
    "fused_add_rms_norm": _fused_add_rms_norm,
    "qk_norm": _qk_norm,
    "silu_and_mul": _silu_and_mul,
    "log_softmax": _log_softmax,
    "paged_attention": _paged_attention,
    "linear": _product,
    "int8_linear": _product,
    "sample": _sample,
}
"""By the name of the method of `Ops` that each checks."""
