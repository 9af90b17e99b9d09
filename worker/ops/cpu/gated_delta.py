"""The gated delta rule, a token at a time, so that a sequence has the same bits however it is cut into steps."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import Floats, Ints
from ..gated_delta import L2_EPS, DeltaShape, DeltaState, DeltaWeights, UnplannedDelta
from ..state import NO_SLOT, StateMetadata
from .arithmetic import ZERO, inverse_rms, sigmoid, sum_of_squares
from .jit import inner, kernel, reduction, routine
from .simd import multiply_add
from .thread_pool import TaskQueue, ThreadPool, parallel_for

_BAND_NUMBERS = 4096  # so many of a state's numbers stay in the L1 cache while all of a chunk's tokens pass


class CpuGatedDelta(UnplannedDelta):
    """`GatedDelta` on a CPU."""

    def __init__(self, thread_pool: ThreadPool, shape: DeltaShape, weights: DeltaWeights) -> None:
        self._thread_pool, self._shape, self._eps = thread_pool, shape, weights.eps
        self._conv, *self._by_head = (each.numpy() for each in weights.on(torch.device("cpu"))[:4])

    def __call__(self, qkvz: Tensor, ba: Tensor, state: DeltaState, metadata: StateMetadata, plan: Tensor) -> Tensor:
        shape, rows, run = self._shape, qkvz.shape[0], self._thread_pool.run
        mixed, out = torch.empty(rows, shape.channels), torch.empty(rows, shape.value_width)
        slots = metadata.starts.numpy(), metadata.sources.numpy(), metadata.targets.numpy()
        heads = shape.key_heads, shape.key_size
        run(_convolve, qkvz.numpy(), self._conv, state.window.numpy(), *slots, *heads, mixed.numpy())
        inputs = mixed.numpy(), qkvz.numpy(), ba.numpy(), *self._by_head, self._eps
        run(_recur, *inputs, state.recurrent.numpy(), *slots, out.numpy())
        return out


@kernel
def _convolve(
    queue: TaskQueue,
    x: Floats,
    weights: Floats,
    windows: Floats,
    starts: Ints,
    sources: Ints,
    targets: Ints,
    key_heads: int,
    key_size: int,
    mixed: Floats,
) -> None:
    """One task convolves a chunk's rows in the channels of one key head: its query, its key and its values.

    x: [rows, channels or more]. weights: [taps, channels]. windows: [slots, taps - 1, channels].
    mixed: [rows, channels].
    """
    arguments = x, weights, windows, starts, sources, targets, key_heads, key_size, mixed
    parallel_for(queue, _convolve_head, len(sources) * key_heads, arguments)


@inner
def _convolve_head(
    task: int,
    x: Floats,
    weights: Floats,
    windows: Floats,
    starts: Ints,
    sources: Ints,
    targets: Ints,
    key_heads: int,
    key_size: int,
    mixed: Floats,
) -> None:
    chunk, head = divmod(task, key_heads)
    first_row, source, past = starts[chunk], sources[chunk], len(weights) - 1
    key_width = key_heads * key_size
    for part in range(3):
        size = key_size if part < 2 else (mixed.shape[1] - 2 * key_width) // key_heads
        first = part * key_width + head * size
        for row in range(first_row, starts[chunk + 1]):
            sums = mixed[row][first : first + size]
            sums[:] = 0
            for tap in range(past + 1):  # oldest first, so that a window may move on in place
                back = row - past + tap
                is_zero = back < first_row and source == NO_SLOT
                inputs = x[back] if back >= first_row else windows[max(source, 0), past + back - first_row]
                inputs, factors = inputs[first : first + size], weights[tap][first : first + size]
                if not is_zero:
                    for i in range(size):
                        sums[i] = multiply_add(inputs[i], factors[i], sums[i])
                if tap and targets[row] != NO_SLOT:
                    kept = windows[targets[row], tap - 1][first : first + size]
                    for i in range(size):
                        kept[i] = ZERO if is_zero else inputs[i]
            for i in range(size):
                sums[i] *= sigmoid(sums[i])
            if part < 2:
                factor = np.float32(1 / math.sqrt((sum_of_squares(sums) + L2_EPS) * (1 if part else size)))
                for i in range(size):
                    sums[i] *= factor


@kernel
def _recur(
    queue: TaskQueue,
    mixed: Floats,
    qkvz: Floats,
    ba: Floats,
    decay_rates: Floats,
    dt_bias: Floats,
    norm: Floats,
    eps: float,
    states: Floats,
    starts: Ints,
    sources: Ints,
    targets: Ints,
    out: Floats,
) -> None:
    """One task takes one value head through a chunk's rows, and applies the gated norm to its results.

    mixed: [rows, channels]. states: [slots, value_heads, value_size, key_size]. out: [rows, value_width].
    """
    arguments = mixed, qkvz, ba, decay_rates, dt_bias, norm, eps, states, starts, sources, targets, out
    parallel_for(queue, _recur_head, len(sources) * len(dt_bias), arguments)


@inner
def _recur_head(
    task: int,
    mixed: Floats,
    qkvz: Floats,
    ba: Floats,
    decay_rates: Floats,
    dt_bias: Floats,
    norm: Floats,
    eps: float,
    states: Floats,
    starts: Ints,
    sources: Ints,
    targets: Ints,
    out: Floats,
) -> None:
    _, heads, size, key_size = states.shape
    chunk, head = divmod(task, heads)
    first_row, end_row, source = starts[chunk], starts[chunk + 1], sources[chunk]
    if first_row == end_row:
        return
    key_width = (mixed.shape[1] - heads * size) // 2
    key_at, value_at = head * (key_width // key_size) // heads * key_size, 2 * key_width + head * size
    last, height = targets[end_row - 1], max(_BAND_NUMBERS // key_size, 1)
    for top in range(0, size, height):
        band = states[last, head][top : top + height]  # the work is done in the last target's slot
        if source == NO_SLOT:
            band[:] = 0
        elif source != last:
            _copy(band, states[source, head][top : top + height])
        for row in range(first_row, end_row):
            query, key = mixed[row][key_at:][:key_size], mixed[row][key_width + key_at :][:key_size]
            decay = np.float32(math.exp(decay_rates[head] * _softplus(ba[row, heads + head] + dt_bias[head])))
            values, results = mixed[row][value_at + top :], out[row][head * size + top :]
            _step(band, query, key, values, decay, sigmoid(ba[row, head]), results)
            if targets[row] != NO_SLOT and row < end_row - 1:
                _copy(states[targets[row], head][top : top + height], band)
    for row in range(first_row, end_row):
        results, gates = out[row][head * size :][:size], qkvz[row][mixed.shape[1] + head * size :]
        factor = inverse_rms(results, eps)
        for i in range(size):
            results[i] = results[i] * factor * norm[i] * (gates[i] * sigmoid(gates[i]))


@inner
def _step(
    band: Floats, query: Floats, key: Floats, values: Floats, decay: np.float32, strength: np.float32, results: Floats
) -> None:
    """Takes some rows of a state through one token. `values` and `results` begin with those rows' own."""
    overlap, _ = _two_dots(query, key, key)
    for j in range(len(band)):
        line = band[j]
        recalled, answer = _two_dots(line, key, query)
        update = strength * (values[j] - decay * recalled)
        results[j] = decay * answer + update * overlap
        for i in range(len(line)):
            line[i] = multiply_add(update, key[i], line[i] * decay)


@reduction
def _two_dots(x: Floats, first: Floats, second: Floats) -> tuple[Any, Any]:
    """x @ first and x @ second, in one pass."""
    one, other = ZERO, ZERO
    for i in range(len(x)):
        one += x[i] * first[i]
        other += x[i] * second[i]
    return one, other


@inner
def _copy(target: Floats, source: Floats) -> None:
    for j in range(len(target)):
        for i in range(target.shape[1]):
            target[j, i] = source[j, i]


@routine
def _softplus(x: np.float32) -> float:
    return max(float(x), 0.0) + math.log1p(math.exp(-abs(float(x))))
