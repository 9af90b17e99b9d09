"""Norms, the gated activation and log-softmax. They compute in float32, whatever they load and store."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiling import padded, warps_for

_HEADS_PER_PROGRAM = 8
_GATES_PER_PROGRAM = 1024
_MAX_LOGITS_AT_ONCE = 4096


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out, lanes = torch.empty_like(x), padded(width)
    _fused_add_rms_norm[(rows,)](x, residual, weight, out, eps, width, lanes, num_warps=warps_for(lanes))
    return out


def qk_norm(qkv: Tensor, weight: Tensor, eps: float) -> None:
    (rows, width), (heads, size) = qkv.shape, weight.shape
    grid, lanes = (rows, -(-heads // _HEADS_PER_PROGRAM)), padded(size)
    warps = warps_for(_HEADS_PER_PROGRAM * lanes)
    _qk_norm[grid](qkv, weight, eps, width, heads, size, _HEADS_PER_PROGRAM, lanes, num_warps=warps)


def silu_and_mul(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(rows, width)
    _silu_and_mul[rows, -(-width // _GATES_PER_PROGRAM)](x, out, width, _GATES_PER_PROGRAM)
    return out


def log_softmax(logits: Tensor) -> Tensor:
    """Unlike torch's, it adds up a row in the same order wherever in memory that row begins."""
    (rows, vocab_size), out = logits.shape, torch.empty_like(logits)
    lanes = min(padded(vocab_size), _MAX_LOGITS_AT_ONCE)
    _log_softmax[(rows,)](logits, out, vocab_size, lanes, num_warps=warps_for(lanes))
    return out


@triton.jit
def _fused_add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program does a row of residual += x, out = rms_norm(residual). x, residual, out: [rows, WIDTH]."""
    column = tl.arange(0, LANES)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    scale = tl.load(weight + column, inside).to(tl.float32)
    total = tl.load(x + at, inside, other=0).to(tl.float32) + tl.load(residual + at, inside, other=0).to(tl.float32)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale, inside)
    tl.store(residual + at, total, inside)


@triton.jit
def _qk_norm(
    qkv: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TOGETHER: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program normalises TOGETHER of a row's first HEADS heads in place.

    qkv: [rows, WIDTH]. weight: [HEADS, SIZE].
    """
    row = qkv + tl.program_id(0).to(tl.int64) * WIDTH
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    at, inside = head * SIZE + lane, (head < HEADS) & (lane < SIZE)
    scale = tl.load(weight + at, inside).to(tl.float32)
    x = tl.load(row + at, inside, other=0).to(tl.float32)
    tl.store(row + at, x * tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None] * scale, inside)


@triton.jit
def _silu_and_mul(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr) -> None:
    """One program computes LANES columns of a row's silu(gates) * ups. x: [rows, 2 * WIDTH]. out: [rows, WIDTH]."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = column < WIDTH
    gates = tl.load(x + 2 * row * WIDTH + column, inside).to(tl.float32)
    ups = tl.load(x + (2 * row + 1) * WIDTH + column, inside).to(tl.float32)
    decay = tl.exp(-tl.abs(gates))
    tl.store(out + row * WIDTH + column, gates * tl.where(gates >= 0, 1, decay) / (1 + decay) * ups, inside)


@triton.jit
def _log_softmax(logits: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> None:
    """One program computes a row's log-softmax. logits, out: [rows, VOCAB]."""
    first, lane = tl.program_id(0).to(tl.int64) * VOCAB, tl.arange(0, LANES)
    peaks, totals = tl.full([LANES], -3e38, tl.float32), tl.full([LANES], 0, tl.float32)
    for start in range(0, VOCAB, LANES):
        x = tl.load(logits + first + start + lane, start + lane < VOCAB, other=-float("inf"))
        higher = tl.maximum(peaks, x)
        peaks, totals = higher, totals * tl.exp(peaks - higher) + tl.exp(x - higher)
    top = tl.max(peaks)
    log_total = tl.log(tl.sum(totals * tl.exp(peaks - top)))
    for start in range(0, VOCAB, LANES):
        at, inside = first + start + lane, start + lane < VOCAB
        tl.store(out + at, tl.load(logits + at, inside) - top - log_total, inside)
