"""Scalar functions and reductions in forms that LLVM can vectorise."""

import math

import numpy as np

from ..arrays import Floats
from .jit import reduction, routine
from .simd import larger, multiply_add

ZERO, ONE = np.float32(0), np.float32(1)

_UNDERFLOW = np.float32(-87)
_LOG2_E = np.float32(1 / math.log(2))
_LN2_HIGH = np.float32(0.693359375)  # few bits, so that its multiples are exact
_LN2_LOW = np.float32(math.log(2) - 0.693359375)
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # adding it leaves the nearest integer, biased as an exponent, in the low bits
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in reversed(range(8)))


@routine
def exp(x: np.float32) -> np.float32:
    """e ** x for x <= 0, accurate to the last bit or two. It is computed as 2 ** n * e ** r, with r near zero."""
    rounded = multiply_add(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    series = ZERO
    for coefficient in _TAYLOR:
        series = multiply_add(series, r, coefficient)
    power = np.int32(np.float32(rounded).view(np.int32) << 23).view(np.float32)
    return series * power if x > _UNDERFLOW else ZERO


@routine
def sigmoid(x: np.float32) -> np.float32:
    decay = exp(-abs(x))
    return (ONE if x >= 0 else decay) / (ONE + decay)


@routine
def exponentiate(x: Floats, scale: np.float32) -> np.float32:
    """Replaces `x` with the numerators of softmax(x * scale), of which the largest is 1. Returns x's former maximum."""
    peak = maximum(x)
    for i in range(len(x)):
        x[i] = exp((x[i] - peak) * scale)
    return peak


@routine
def inverse_rms(x: Floats, eps: float) -> np.float32:
    """The factor by which an RMS norm multiplies `x`."""
    return np.float32(1 / np.sqrt(sum_of_squares(x) / len(x) + eps))


@reduction
def maximum(x: Floats) -> np.float32:
    peak = x[0]
    for i in range(len(x)):
        peak = larger(peak, x[i])
    return np.float32(peak)


@reduction
def total(x: Floats) -> np.float32:
    result = ZERO
    for i in range(len(x)):
        result += x[i]
    return result


@reduction
def sum_of_squares(x: Floats) -> np.float32:
    result = ZERO
    for i in range(len(x)):
        result += x[i] * x[i]
    return result
