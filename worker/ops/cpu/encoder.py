"""The CPU's kernels for what a BERT layer does between its matrix products."""

import math

import numpy as np

from ..arrays import Floats, Ints
from .arithmetic import ONE, ZERO, exp, exponentiate, inverse_rms, total
from .jit import kernel, routine
from .simd import PANEL, TILE_ROWS, multiply_add, product
from .thread_pool import TaskQueue, parallel_for

_multiply_panel = product(PANEL)

# The normal distribution's tail to within 1e-7, by Abramowitz and Stegun's formula 7.1.26.
_TAIL_SCALE = np.float32(0.3275911 / math.sqrt(2))
_TAIL = tuple(np.float32(c / 2) for c in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0))
_MINUS_HALF = np.float32(-0.5)


@kernel
def gelu(queue: TaskQueue, x: Floats, bias: Floats) -> None:
    """x = gelu(x + bias), with one task for each row. x: [rows, width]. bias: [width]."""
    parallel_for(queue, _gelu, len(x), (x, bias))


@routine
def _gelu(row: int, x: Floats, bias: Floats) -> None:
    for i in range(len(bias)):
        value = x[row, i] + bias[i]
        t, series = ONE / multiply_add(abs(value), _TAIL_SCALE, ONE), ZERO
        for coefficient in _TAIL:
            series = multiply_add(series, t, coefficient)
        tail = series * exp(_MINUS_HALF * value * value)
        x[row, i] = value * (ONE - tail if value > 0 else tail)


@kernel
def fused_add_layer_norm(
    queue: TaskQueue, hidden: Floats, x: Floats, bias: Floats, scale: Floats, shift: Floats, eps: float
) -> None:
    """hidden = layer_norm(hidden + x + bias) * scale + shift, with one task for each row.

    hidden, x: [rows, width]. bias, scale, shift: [width].
    """
    parallel_for(queue, _fused_add_layer_norm, len(x), (hidden, x, bias, scale, shift, eps))


@routine
def _fused_add_layer_norm(
    row: int, hidden: Floats, x: Floats, bias: Floats, scale: Floats, shift: Floats, eps: float
) -> None:
    out, width = hidden[row], len(bias)
    for i in range(width):
        out[i] += x[row, i] + bias[i]
    mean = np.float32(total(out) / width)
    for i in range(width):
        out[i] -= mean
    factor = inverse_rms(out, eps)
    for i in range(width):
        out[i] = out[i] * factor * scale[i] + shift[i]


@kernel
def attend(queue: TaskQueue, qkv: Floats, bias: Floats, starts: Ints, out: Floats) -> None:
    """One task computes bidirectional attention for one head of one sequence.

    Sequence i has the rows from `starts[i]` to `starts[i + 1]`.
    qkv: [rows, 3, heads, size]. bias: [3, heads, size]. out: [rows, heads, size].
    """
    parallel_for(queue, _attend_head, (len(starts) - 1) * out.shape[1], (qkv, bias, starts, out))


@routine
def _attend_head(task: int, qkv: Floats, bias: Floats, starts: Ints, out: Floats) -> None:
    sequence, head = divmod(task, out.shape[1])
    first, length, size = starts[sequence], starts[sequence + 1] - starts[sequence], out.shape[2]
    queries = np.empty((length, size), np.float32)
    keys = np.zeros((-(-length // PANEL), size, PANEL), np.float32)
    values = np.zeros((length, -(-size // PANEL) * PANEL), np.float32)
    for row in range(length):
        for i in range(size):
            queries[row, i] = qkv[first + row, 0, head, i] + bias[0, head, i]
            values[row, i] = qkv[first + row, 2, head, i] + bias[2, head, i]
        for i in range(size):  # the keys' bias is left out, since it moves all of a query's scores alike
            keys[row // PANEL, i, row % PANEL] = qkv[first + row, 1, head, i]

    scores = np.empty((TILE_ROWS, len(keys) * PANEL), np.float32)
    sums = np.empty((TILE_ROWS, values.shape[1]), np.float32)
    for top in range(0, length, TILE_ROWS):
        rows = min(TILE_ROWS, length - top)
        for panel in range(len(keys)):
            _multiply_panel(scores[:, panel * PANEL :], queries[top : top + rows], keys[panel])
        for row in range(rows):
            exponentiate(scores[row, :length], np.float32(size**-0.5))
        for column in range(0, size, PANEL):
            _multiply_panel(sums[:, column:], scores[:rows], values[:, column:])
        for row in range(rows):
            norm = ONE / total(scores[row, :length])
            for i in range(size):
                out[first + top + row, head, i] = sums[row, i] * norm
