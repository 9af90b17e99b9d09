"""Norms and the gated activation, row by row."""

import numpy as np
from numba import prange

from .arithmetic import ONE, exp, sum_of_squares
from .jit import Floats, kernel, routine


@kernel
def add_norm(x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    for row in prange(len(x)):
        for i in range(len(weight)):
            residual[row, i] += x[row, i]
        factor = _inverse_rms(residual[row], eps)
        for i in range(len(weight)):
            out[row, i] = residual[row, i] * factor * weight[i]


@kernel
def norm_heads(heads: Floats, weight: Floats, eps: float) -> None:
    for row in prange(len(heads)):
        for head in range(len(weight)):
            factor = _inverse_rms(heads[row, head], eps)
            for i in range(weight.shape[1]):
                heads[row, head, i] = heads[row, head, i] * factor * weight[head, i]


@kernel
def gate(x: Floats, out: Floats) -> None:
    width = out.shape[1]
    for row in prange(len(x)):
        _gate_row(x[row, :width], x[row, width:], out[row])


@routine
def _inverse_rms(x: Floats, eps: float) -> np.float32:
    return np.float32(1 / np.sqrt(sum_of_squares(x) / len(x) + eps))


@routine
def _gate_row(gates: Floats, ups: Floats, out: Floats) -> None:
    for i in range(len(out)):
        decay = exp(-abs(gates[i]))
        sigmoid = (ONE if gates[i] >= 0 else decay) / (ONE + decay)
        out[i] = gates[i] * sigmoid * ups[i]
