"""Draws tokens without sorting the vocabulary: top-k, top-p and min-p each come down to a least weight."""

import numpy as np

from .arithmetic import ONE, ZERO, exponentiate, maximum
from .jit import Floats, Ints, kernel, reduction, routine
from .team import Board, spread

_RUN = 256  # the cumulative distribution is searched in runs of this many tokens, and then within one


@kernel
def draw(board: Board, logits: Floats, settings: Floats, tokens: Ints) -> None:
    spread(board, _draw_row, len(logits), (logits, settings, tokens))


@routine
def _draw_row(row: int, logits: Floats, settings: Floats, tokens: Ints) -> None:
    tokens[row] = _draw(logits[row], settings[row])


@routine
def _draw(weights: Floats, settings: Floats) -> int:
    temperature, top_k, top_p, min_p, uniform = settings
    if temperature == 0:
        return _first(weights, maximum(weights))
    exponentiate(weights, ONE / temperature)
    least = ZERO
    if top_k < len(weights):
        least = _cut_off(weights, top_k, by_count=True)
    if top_p < 1:
        least = max(least, _cut_off(weights, top_p * _mass(weights, least, False), by_count=False))
    return _quantile(weights, max(least, min_p), uniform)


@routine
def _first(x: Floats, value: np.float32) -> int:
    for i in range(len(x)):
        if x[i] == value:
            return i
    return 0


@routine
def _cut_off(weights: Floats, wanted: np.float32, by_count: bool) -> np.float32:
    """The highest bar at which the weights that clear it still make up the `wanted` mass or count."""
    # Positive floats are ordered as their bits are, so thirty halvings find the bar exactly.
    low, high = 0, int(np.float32(1).view(np.int32))
    while low < high:
        middle = (low + high + 1) // 2
        if _mass(weights, np.int32(middle).view(np.float32), by_count) >= wanted:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@routine
def _quantile(weights: Floats, least: np.float32, uniform: np.float32) -> int:
    runs = np.array([_mass(weights[start : start + _RUN], least, False) for start in range(0, len(weights), _RUN)])
    run, rest = _locate(runs, ZERO, float(uniform) * runs.astype(np.float64).sum())
    return run * _RUN + _locate(weights[run * _RUN : (run + 1) * _RUN], least, rest)[0]


@routine
def _locate(weights: Floats, least: np.float32, point: float) -> tuple[int, float]:
    """The weight that `point` falls in, and how far into it. Rounding cannot push it onto one that is ruled out."""
    found, into = 0, point
    for i in range(len(weights)):
        if weights[i] > 0 and weights[i] >= least:
            found, into = i, point
            point -= weights[i]
            if point < 0:
                break
    return found, into


@reduction
def _mass(weights: Floats, least: np.float32, by_count: bool) -> np.float32:
    result = ZERO
    for i in range(len(weights)):
        result += (ONE if by_count else weights[i]) if weights[i] >= least else ZERO
    return result
