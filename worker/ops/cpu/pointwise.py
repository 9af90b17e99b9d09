"""Norms and the gated activation, row by row."""

import numpy as np

from .arithmetic import ONE, exp, sum_of_squares
from .jit import Floats, kernel, routine
from .thread_pool import TaskQueue, spread


@kernel
def add_norm(board: TaskQueue, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    spread(board, _add_norm, len(x), (x, residual, weight, eps, out))


@routine
def _add_norm(row: int, x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    for i in range(len(weight)):
        residual[row, i] += x[row, i]
    factor = _inverse_rms(residual[row], eps)
    for i in range(len(weight)):
        out[row, i] = residual[row, i] * factor * weight[i]


@kernel
def norm_heads(board: TaskQueue, heads: Floats, weight: Floats, eps: float) -> None:
    spread(board, _norm_heads, len(heads), (heads, weight, eps))


@routine
def _norm_heads(row: int, heads: Floats, weight: Floats, eps: float) -> None:
    for head in range(len(weight)):
        factor = _inverse_rms(heads[row, head], eps)
        for i in range(weight.shape[1]):
            heads[row, head, i] = heads[row, head, i] * factor * weight[head, i]


@kernel
def gate(board: TaskQueue, x: Floats, out: Floats) -> None:
    spread(board, _gate, len(x), (x, out))


@routine
def _inverse_rms(x: Floats, eps: float) -> np.float32:
    return np.float32(1 / np.sqrt(sum_of_squares(x) / len(x) + eps))


@routine
def _gate(row: int, x: Floats, out: Floats) -> None:
    gates, ups = x[row, : out.shape[1]], x[row, out.shape[1] :]
    for i in range(len(ups)):
        decay = exp(-abs(gates[i]))
        sigmoid = (ONE if gates[i] >= 0 else decay) / (ONE + decay)
        out[row, i] = gates[i] * sigmoid * ups[i]
