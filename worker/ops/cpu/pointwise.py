"""Norms and the gated activation, row by row."""

import numpy as np

from ..arrays import Floats
from .arithmetic import ONE, exp, sum_of_squares
from .jit import kernel, routine
from .thread_pool import TaskQueue, parallel_for


@kernel
def fused_add_rms_norm(queue: TaskQueue, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    """One task does a row of residual += x, out = rms_norm(residual). x, residual, out: [rows, width]."""
    parallel_for(queue, _fused_add_rms_norm, len(x), (x, residual, weight, eps, out))


@routine
def _fused_add_rms_norm(row: int, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    for i in range(len(weight)):
        residual[row, i] += x[row, i]
    factor = _inverse_rms(residual[row], eps)
    for i in range(len(weight)):
        out[row, i] = residual[row, i] * factor * weight[i]


@kernel
def qk_norm(queue: TaskQueue, heads: Floats, weight: Floats, eps: float) -> None:
    """One task normalises a row's leading heads in place. heads: [rows, all heads, size]. weight: [leading, size]."""
    parallel_for(queue, _qk_norm, len(heads), (heads, weight, eps))


@routine
def _qk_norm(row: int, heads: Floats, weight: Floats, eps: float) -> None:
    for head in range(len(weight)):
        factor = _inverse_rms(heads[row, head], eps)
        for i in range(weight.shape[1]):
            heads[row, head, i] = heads[row, head, i] * factor * weight[head, i]


@kernel
def silu_and_mul(queue: TaskQueue, x: Floats, out: Floats) -> None:
    """One task does a row of out = silu(first half) * second half. x: [rows, 2 * width]. out: [rows, width]."""
    parallel_for(queue, _silu_and_mul, len(x), (x, out))


@routine
def _inverse_rms(x: Floats, eps: float) -> np.float32:
    return np.float32(1 / np.sqrt(sum_of_squares(x) / len(x) + eps))


@routine
def _silu_and_mul(row: int, x: Floats, out: Floats) -> None:
    gates, ups = x[row, : out.shape[1]], x[row, out.shape[1] :]
    for i in range(len(ups)):
        decay = exp(-abs(gates[i]))
        sigmoid = (ONE if gates[i] >= 0 else decay) / (ONE + decay)
        out[row, i] = gates[i] * sigmoid * ups[i]
