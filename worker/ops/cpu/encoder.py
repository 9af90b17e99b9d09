"""What a BERT layer does between its matrix products, on the CPU's team of threads.

Numba notices a change to this file and to `ops/cpu`, but to no other, so these call nothing from elsewhere.
"""

import math

import numpy as np

from .arithmetic import ONE, ZERO, exp, exponentiate, sum_of_squares, total
from .jit import Floats, Ints, kernel, routine
from .simd import PANEL, TILE_ROWS, multiply_add, product
from .thread_pool import TaskQueue, spread

_multiply_panel = product(PANEL)

# The normal distribution's tail to within 1e-7, by Abramowitz and Stegun's formula 7.1.26.
_TAIL_SCALE = np.float32(0.3275911 / math.sqrt(2))
_TAIL = tuple(np.float32(c / 2) for c in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0))
_MINUS_HALF = np.float32(-0.5)


@kernel
def gelu(board: TaskQueue, x: Floats, bias: Floats) -> None:
    """x = gelu(x + bias)"""
    spread(board, _gelu, len(x), (x, bias))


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
def add_norm(
    board: TaskQueue, hidden: Floats, x: Floats, bias: Floats, scale: Floats, shift: Floats, eps: float
) -> None:
    """hidden = layer_norm(hidden + x + bias)"""
    spread(board, _add_norm, len(x), (hidden, x, bias, scale, shift, eps))


@routine
def _add_norm(row: int, hidden: Floats, x: Floats, bias: Floats, scale: Floats, shift: Floats, eps: float) -> None:
    out, width = hidden[row], len(bias)
    for i in range(width):
        out[i] += x[row, i] + bias[i]
    mean = np.float32(total(out) / width)
    for i in range(width):
        out[i] -= mean
    factor = np.float32(1 / np.sqrt(sum_of_squares(out) / width + eps))
    for i in range(width):
        out[i] = out[i] * factor * scale[i] + shift[i]


@kernel
def attend(board: TaskQueue, qkv: Floats, bias: Floats, starts: Ints, out: Floats) -> None:
    """Each row attends to all of its own passage, which runs from one of `starts` to the next.

    qkv: [rows, 3, heads, size]. bias: [3, heads, size]. out: [rows, heads, size].
    """
    spread(board, _attend_head, (len(starts) - 1) * out.shape[1], (qkv, bias, starts, out))


@routine
def _attend_head(task: int, qkv: Floats, bias: Floats, starts: Ints, out: Floats) -> None:
    pooling_input, head = divmod(task, out.shape[1])
    first, length, size = starts[pooling_input], starts[pooling_input + 1] - starts[pooling_input], out.shape[2]
    queries = np.empty((length, size), np.float32)
    keys = np.zeros((-(-length // PANEL), size, PANEL), np.float32)
    values = np.zeros((length, -(-size // PANEL) * PANEL), np.float32)
    for row in range(length):
        for i in range(size):
            queries[row, i] = qkv[first + row, 0, head, i] + bias[0, head, i]
            values[row, i] = qkv[first + row, 2, head, i] + bias[2, head, i]
        for i in range(size):  # a key's bias would move all of a query's scores alike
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
