"""Norms, gates, gated activations, soft caps and log-softmax. They compute in float32, whatever they load and store."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..experts import OAI_ALPHA, OAI_LIMIT, Activation
from .tiling import padded, warps_for

_HEADS_PER_PROGRAM = 8
_NUMBERS_PER_PROGRAM = 1024
_MAX_LOGITS_AT_ONCE = 4096
_OAI_ALPHA, _OAI_LIMIT = tl.constexpr(OAI_ALPHA), tl.constexpr(OAI_LIMIT)
_GELU_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))  # (1 + tanh(x)) / 2 is sigmoid(2 * x)


def fused_add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out, lanes = x.new_empty(rows, width), padded(width)
    _rms_norm[(rows,)](x.contiguous(), residual, weight, out, eps, width, lanes, num_warps=warps_for(lanes))
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return fused_add_rms_norm(x, None, weight, eps)


def qk_norm(qkv: Tensor, weight: Tensor, eps: float) -> None:
    (rows, width), (heads, size) = qkv.shape, weight.shape
    grid, lanes = (rows, -(-heads // _HEADS_PER_PROGRAM)), padded(size)
    warps = warps_for(_HEADS_PER_PROGRAM * lanes)
    _qk_norm[grid](qkv, weight, eps, width, heads, size, _HEADS_PER_PROGRAM, lanes, num_warps=warps)


def act_and_mul(x: Tensor, activation: Activation) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(rows, width)
    _act_and_mul[rows, -(-width // _NUMBERS_PER_PROGRAM)](x.contiguous(), out, activation, width, _NUMBERS_PER_PROGRAM)
    return out


def sigmoid_gate(x: Tensor, gates: Tensor) -> None:
    rows, width = x.shape
    grid = rows, -(-width // _NUMBERS_PER_PROGRAM)
    _sigmoid_gate[grid](x, gates.contiguous(), width, gates.shape[1], _NUMBERS_PER_PROGRAM)


def soft_cap(x: Tensor, cap: float) -> None:
    rows, width = x.shape
    _soft_cap[rows, -(-width // _NUMBERS_PER_PROGRAM)](x, float(cap), x.stride(0), width, _NUMBERS_PER_PROGRAM)


def log_softmax(logits: Tensor) -> Tensor:
    """Unlike torch's, it adds up a row in the same order wherever in memory that row begins."""
    (rows, vocab_size), out = logits.shape, torch.empty_like(logits)
    lanes = min(padded(vocab_size), _MAX_LOGITS_AT_ONCE)
    _log_softmax[(rows,)](logits, out, vocab_size, lanes, num_warps=warps_for(lanes))
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor | None,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program does a row of out = rms_norm(x), or of residual += x, out = rms_norm(residual): [rows, WIDTH]."""
    column = tl.arange(0, LANES)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    scale = tl.load(weight + column, inside).to(tl.float32)
    total = tl.load(x + at, inside, other=0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + at, inside, other=0).to(tl.float32)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale, inside)
    if residual is not None:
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
def _act_and_mul(
    x: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    """One program combines LANES of a row's gates with their ups. x: [rows, 2 * WIDTH]. out: [rows, WIDTH]."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = column < WIDTH
    gates = tl.load(x + 2 * row * WIDTH + column, inside).to(tl.float32)
    ups = tl.load(x + (2 * row + 1) * WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, activate(gates, ups, ACTIVATION), inside)


@triton.jit
def activate(gates: tl.tensor, ups: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Combines gates with ups, in float32. Each `Activation` is gates * sigmoid(logits) * ups, for its own logits."""
    if ACTIVATION == "silu":
        logits = gates
    elif ACTIVATION == "gelu_tanh":
        logits = _GELU_SCALE * gates * (1 + 0.044715 * gates * gates)
    else:
        tl.static_assert(ACTIVATION == "swiglu_oai")
        gates, ups = tl.minimum(gates, _OAI_LIMIT), tl.minimum(tl.maximum(ups, -_OAI_LIMIT), _OAI_LIMIT) + 1
        logits = _OAI_ALPHA * gates
    return gates * sigmoid(logits) * ups


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Unlike Triton's, it overflows for no `x`."""
    decay = tl.exp(-tl.abs(x))
    return tl.where(x >= 0, 1, decay) / (1 + decay)


@triton.jit
def _soft_cap(x: tl.tensor, cap: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr) -> None:
    """One program caps LANES numbers of a row in place. x: [rows, WIDTH], with rows `stride` apart."""
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    at, inside = x + tl.program_id(0).to(tl.int64) * stride + column, column < WIDTH
    scaled = tl.load(at, inside).to(tl.float32) / cap
    decay = tl.exp(-2 * tl.abs(scaled))
    tl.store(at, tl.where(scaled < 0, -cap, cap) * (1 - decay) / (1 + decay), inside)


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


@triton.jit
def _sigmoid_gate(
    x: tl.tensor, gates: tl.tensor, WIDTH: tl.constexpr, GATES: tl.constexpr, LANES: tl.constexpr
) -> None:
    """One program does x *= sigmoid(gates) for LANES numbers of a row. x: [rows, WIDTH]. gates: [rows, WIDTH or 1]."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    at, inside = x + row * WIDTH + column, column < WIDTH
    logits = tl.load(gates + row) if GATES == 1 else tl.load(gates + row * GATES + column, inside, other=0)
    tl.store(at, tl.load(at, inside, other=0).to(tl.float32) * sigmoid(logits.to(tl.float32)), inside)
