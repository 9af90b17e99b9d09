"""Samples tokens without sorting the vocabulary: top-k, top-p and min-p each come down to a least weight.

A token's weight is its probability over that of the likeliest token.
"""

import numpy as np

from ....protocol.generation import NO_TOKEN
from ..arrays import Floats, Ints
from .arithmetic import ONE, ZERO, exponentiate, maximum
from .jit import kernel, reduction, routine
from .thread_pool import TaskQueue, parallel_for

_RUN = 256  # the cumulative distribution is searched in runs of this many tokens, and then within one
_INFINITY = np.float32(np.inf)


@kernel
def sample(queue: TaskQueue, logits: Floats, settings: Floats, tokens: Ints) -> None:
    """One task samples a row's token, by inverse CDF. logits: [rows, vocab]. settings: [rows, 5]."""
    parallel_for(queue, _sample_row, len(logits), (logits, settings, tokens))


@routine
def _sample_row(row: int, logits: Floats, settings: Floats, tokens: Ints) -> None:
    tokens[row] = _sample_token(logits[row], settings[row])


@routine
def _sample_token(weights: Floats, settings: Floats) -> int:
    """Samples from one row. `weights` holds its logits at first, and is overwritten."""
    temperature, top_k, top_p, min_p, uniform = settings
    if _has_nan_or_inf(weights):
        return NO_TOKEN
    if temperature == 0:
        return _first(weights, maximum(weights))
    exponentiate(weights, ONE / temperature)
    least = ZERO
    if top_k < len(weights):
        least = _threshold(weights, top_k, by_count=True)
    if top_p < 1:
        least = max(least, _threshold(weights, top_p * _mass(weights, least), by_count=False))
    return _quantile(weights, max(least, min_p), uniform)


@routine
def _has_nan_or_inf(logits: Floats) -> bool:
    """-inf does not count, since it marks a banned token. The loop has no early exit, so that it is vectorised."""
    all_below = True
    for i in range(len(logits)):
        all_below &= logits[i] < _INFINITY
    return not all_below


@routine
def _first(x: Floats, value: np.float32) -> int:
    """The first index at which `x` has this value, or 0."""
    for i in range(len(x)):
        if x[i] == value:
            return i
    return 0


@routine
def _threshold(weights: Floats, wanted: np.float32, by_count: bool) -> np.float32:
    """The highest threshold at which the weights that reach it still make up the `wanted` mass or count."""
    # Floats from 0 to 1 are ordered as their low thirty bits are, so the threshold is found a bit at a time.
    threshold = 0
    for bit in range(29, -1, -1):
        higher = np.int32(threshold | 1 << bit).view(np.float32)
        cleared = _count(weights, higher) if by_count else _mass(weights, higher)
        if cleared >= wanted and cleared > 0:
            threshold |= 1 << bit
    return np.int32(threshold).view(np.float32)


@routine
def _quantile(weights: Floats, least: np.float32, uniform: np.float32) -> int:
    """The token at the point `uniform` of the cumulative distribution of the weights that reach `least`."""
    runs = np.array([_mass(weights[start : start + _RUN], least) for start in range(0, len(weights), _RUN)])
    run, rest = _locate(runs, ZERO, float(uniform) * runs.astype(np.float64).sum())
    return run * _RUN + _locate(weights[run * _RUN : (run + 1) * _RUN], least, rest)[0]


@routine
def _locate(weights: Floats, least: np.float32, point: float) -> tuple[int, float]:
    """The index of the weight that `point` falls in when they are laid end to end, and how far into it.

    Weights of zero or below `least` are skipped, so rounding cannot select a token that is ruled out.
    """
    found, into = 0, point
    for i in range(len(weights)):
        if weights[i] > 0 and weights[i] >= least:
            found, into = i, point
            point -= weights[i]
            if point < 0:
                break
    return found, into


@reduction
def _mass(weights: Floats, least: np.float32) -> np.float32:
    """The sum of the weights that reach `least`."""
    result = ZERO
    for i in range(len(weights)):
        result += weights[i] if weights[i] >= least else ZERO
    return result


@reduction
def _count(weights: Floats, least: np.float32) -> np.float32:
    """How many weights reach `least`."""
    result = ZERO
    for i in range(len(weights)):
        result += ONE if weights[i] >= least else ZERO
    return result
