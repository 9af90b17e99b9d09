"""Norms, gates, gated activations and the soft cap, row by row."""

import math
from typing import TypeAlias

import numpy as np

from ..arrays import Floats
from ..experts import OAI_ALPHA, OAI_LIMIT, Activation
from .arithmetic import ONE, exp, inverse_rms, sigmoid
from .jit import inner, kernel, routine
from .thread_pool import TaskQueue, parallel_for

Coefficients: TypeAlias = tuple[float, float, float, float]
"""(a, b, limit, shift) in g * sigmoid(a * g + b * g ** 3) * (u + shift), which every activation is a case of.

g is the gate, cut off above the limit, and u is the up projection, cut off at that size on both sides.
"""

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # since (1 + tanh(z)) / 2 = sigmoid(2 * z)

ACTIVATIONS: dict[Activation, Coefficients] = {
    "silu": (1.0, 0.0, math.inf, 0.0),
    "gelu_tanh": (_GELU_SLOPE, _GELU_SLOPE * 0.044715, math.inf, 0.0),
    "swiglu_oai": (OAI_ALPHA, 0.0, OAI_LIMIT, 1.0),
}

_CAPPED_PER_TASK = 1 << 14  # so that all threads share one row of logits


@kernel
def fused_add_rms_norm(queue: TaskQueue, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    """One task does a row of residual += x, out = rms_norm(residual). x, residual, out: [rows, width]."""
    parallel_for(queue, _fused_add_rms_norm, len(x), (x, residual, weight, eps, out))


@routine
def _fused_add_rms_norm(row: int, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    for i in range(len(weight)):
        residual[row, i] += x[row, i]
    factor = inverse_rms(residual[row], eps)
    for i in range(len(weight)):
        out[row, i] = residual[row, i] * factor * weight[i]


@kernel
def rms_norm(queue: TaskQueue, x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    """One task does a row of out = rms_norm(x). x, out: [rows, width]."""
    parallel_for(queue, _rms_norm, len(x), (x, weight, eps, out))


@routine
def _rms_norm(row: int, x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    for i in range(len(weight)):  # a copy is summed, so that the order of the sum does not depend on x's strides
        out[row, i] = x[row, i]
    factor = inverse_rms(out[row], eps)
    for i in range(len(weight)):
        out[row, i] = out[row, i] * factor * weight[i]


@kernel
def qk_norm(queue: TaskQueue, heads: Floats, weight: Floats, eps: float) -> None:
    """One task normalises a row's leading heads in place. heads: [rows, all heads, size]. weight: [leading, size]."""
    parallel_for(queue, _qk_norm, len(heads), (heads, weight, eps))


@routine
def _qk_norm(row: int, heads: Floats, weight: Floats, eps: float) -> None:
    for head in range(len(weight)):
        factor = inverse_rms(heads[row, head], eps)
        for i in range(weight.shape[1]):
            heads[row, head, i] = heads[row, head, i] * factor * weight[head, i]


@kernel
def act_and_mul(queue: TaskQueue, x: Floats, activation: Coefficients, out: Floats) -> None:
    """One task combines a row's gates with its up projections. x: [rows, 2 * width or more]. out: [rows, width]."""
    parallel_for(queue, _act_and_mul, len(x), (x, activation, out))


@routine
def _act_and_mul(row: int, x: Floats, activation: Coefficients, out: Floats) -> None:
    a, b = np.float32(activation[0]), np.float32(activation[1])
    limit, shift = np.float32(activation[2]), np.float32(activation[3])
    gates, ups = x[row], x[row][out.shape[1] :]
    for i in range(out.shape[1]):
        gate, up = _at_most(gates[i], limit), -_at_most(-_at_most(ups[i], limit), limit)
        out[row, i] = gate * sigmoid(gate * (a + b * gate * gate)) * (up + shift)


@routine
def _at_most(x: np.float32, limit: np.float32) -> np.float32:
    return limit if x > limit else x


@kernel
def soft_cap(queue: TaskQueue, x: Floats, cap: float) -> None:
    """One task does x = cap * tanh(x / cap) for a piece of a row. x: [rows, width]."""
    pieces = -(-x.shape[1] // _CAPPED_PER_TASK)
    parallel_for(queue, _soft_cap, len(x) * pieces, (x, np.float32(cap), pieces))


@routine
def _soft_cap(task: int, x: Floats, cap: np.float32, pieces: int) -> None:
    row, piece = divmod(task, pieces)
    numbers, rate = x[row][piece * _CAPPED_PER_TASK :][:_CAPPED_PER_TASK], np.float32(-2) / cap
    for i in range(len(numbers)):
        decay = exp(abs(numbers[i]) * rate)
        size = cap * (ONE - decay) / (ONE + decay)
        numbers[i] = size if numbers[i] > 0 else -size if numbers[i] < 0 else numbers[i]


@kernel
def sigmoid_gate(queue: TaskQueue, x: Floats, gates: Floats) -> None:
    """One task does a row of x *= sigmoid(gates). x: [rows, width]. gates: the same, or [rows, 1]."""
    parallel_for(queue, _gate_row, len(x), (x, gates))


@inner
def _gate_row(row: int, x: Floats, gates: Floats) -> None:
    if gates.shape[1] == 1:
        factor = sigmoid(gates[row, 0])
        for i in range(x.shape[1]):
            x[row, i] *= factor
    else:
        for i in range(x.shape[1]):
            x[row, i] *= sigmoid(gates[row, i])
