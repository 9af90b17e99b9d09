"""A layer's experts as two grouped products.

Each of a row's choices gets a slot, and the slots are sorted by expert. A group is a run of slots that one expert
multiplies together, so its weights are read once for all of them. The sorting is a kernel too, so a graph replays
the whole layer whichever experts are chosen.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..arrays import Floats, Ints
from ..experts import Activation, ExpertWeights
from .encoding import Encoding
from .jit import inner, kernel, routine
from .linear import BAND_ROWS, FEW_ROWS, add_bias, multiply_band, multiply_pair
from .packing import PackedMatrices, Panels
from .pointwise import ACTIVATIONS, act_and_mul
from .simd import PANEL, multiply_add
from .storage import Arena, Scratch
from .thread_pool import TaskQueue, ThreadPool, parallel_for


class CpuExperts:
    """`Experts` on the CPU. A row's result is summed in the order of its choices, so it is the same in any batch."""

    def __init__(
        self,
        thread_pool: ThreadPool,
        arena: Arena,
        scratch: Scratch,
        held: range,
        read: Callable[[int], ExpertWeights],
        activation: Activation,
        dtype: torch.dtype,
    ) -> None:
        self._thread_pool, self._scratch = thread_pool, scratch
        self._held, self._activation = (held.start, held.stop), ACTIVATIONS[activation]
        for index, each in enumerate(map(read, held)):
            if index == 0:
                self._gate_up = PackedMatrices(arena, len(held), each.gate_up, each.gate_up_bias is not None, dtype)
                self._down = PackedMatrices(arena, len(held), each.down, each.down_bias is not None, dtype)
            self._gate_up.put(index, each.gate_up, each.gate_up_bias)
            self._down.put(index, each.down, each.down_bias)

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        run, ids = self._thread_pool.run, expert_ids.numpy()
        most_groups = min(len(self._down.panels), ids.size) + ids.size // BAND_ROWS
        slots, groups, group_count = (
            self._scratch.empty(size, np.int32) for size in (ids.shape, (most_groups, 3), (1,))
        )

        def by_slot(width: int) -> Floats:
            return self._scratch.empty((ids.size, width), np.float32)

        def multiply(inputs: Floats, matrices: PackedMatrices) -> Floats:
            y = by_slot(matrices.padded_outputs)
            run(_grouped_product, inputs, matrices.panels, matrices.encoding, matrices.biases, groups, group_count, y)
            return y

        run(_sort, ids, self._held, slots, groups, group_count)
        run(_scatter, x.numpy(), ids, self._held, slots, hidden := by_slot(x.shape[1]))
        hidden = multiply(hidden, self._gate_up)
        run(act_and_mul, hidden, self._activation, hidden := by_slot(self._down.inputs))
        hidden, out = multiply(hidden, self._down), torch.empty(x.shape)
        run(_combine, hidden, ids, self._held, slots, weights.numpy(), out.numpy())
        return out


@kernel
def _sort(
    queue: TaskQueue, expert_ids: Ints, held: tuple[int, int], slots: Ints, groups: Ints, group_count: Ints
) -> None:
    """A single task gives a slot to each choice of a held expert, and cuts the slots into groups.

    expert_ids, slots: [rows, top_k]. held: the range of experts. group_count: [1].
    groups: [most groups, 3], each an index among the held experts and a range of slots. An expert with more rows than
    stay in the cache has several groups.
    """
    parallel_for(queue, _sort_slots, 1, (expert_ids, held, slots, groups, group_count))


@routine
def _sort_slots(_: int, expert_ids: Ints, held: tuple[int, int], slots: Ints, groups: Ints, group_count: Ints) -> None:
    first, end = held
    counts, starts = np.zeros(end - first, np.int64), np.empty(end - first, np.int64)
    for row in range(len(slots)):
        for place in range(slots.shape[1]):
            if first <= expert_ids[row, place] < end:
                slots[row, place] = counts[expert_ids[row, place] - first]
                counts[expert_ids[row, place] - first] += 1
    group = start = 0
    for expert in range(end - first):
        bands = -(-counts[expert] // BAND_ROWS)
        for band in range(bands):
            groups[group, 0] = expert
            groups[group, 1] = start + counts[expert] * band // bands
            groups[group, 2] = start + counts[expert] * (band + 1) // bands
            group += 1
        starts[expert] = start
        start += counts[expert]
    group_count[0] = group
    for row in range(len(slots)):
        for place in range(slots.shape[1]):
            if first <= expert_ids[row, place] < end:
                slots[row, place] += starts[expert_ids[row, place] - first]


@kernel
def _scatter(queue: TaskQueue, x: Floats, expert_ids: Ints, held: tuple[int, int], slots: Ints, y: Floats) -> None:
    """One task copies a row to each of its slots. x: [rows, hidden_size]. y: [slots, hidden_size]."""
    parallel_for(queue, _scatter_row, len(x), (x, expert_ids, held, slots, y))


@inner
def _scatter_row(row: int, x: Floats, expert_ids: Ints, held: tuple[int, int], slots: Ints, y: Floats) -> None:
    for place in range(slots.shape[1]):
        if held[0] <= expert_ids[row, place] < held[1]:
            target = y[slots[row, place]]
            for i in range(x.shape[1]):
                target[i] = x[row, i]


@kernel
def _grouped_product(
    queue: TaskQueue,
    x: Floats,
    panels: Panels,
    encoding: Encoding,
    biases: Floats,
    groups: Ints,
    group_count: Ints,
    y: Floats,
) -> None:
    """One task multiplies a group's slots by two panels of its expert, or does nothing.

    A graph fixes the number of tasks, which is enough for the most groups. The idle ones are spread evenly among the
    others, so that each thread's share has as much work.
    x: [slots, inputs]. panels: [experts, panels, bytes]. biases: [experts, outputs or 0]. y: [slots, outputs].
    """
    arguments = x, panels, encoding, biases, groups, group_count, y
    parallel_for(queue, _multiply_group, len(groups) * panels.shape[1] // 2, arguments)


@routine
def _multiply_group(
    task: int, x: Floats, panels: Panels, encoding: Encoding, biases: Floats, groups: Ints, group_count: Ints, y: Floats
) -> None:
    item, later = task * group_count[0] // len(groups), (task + 1) * group_count[0] // len(groups)
    if item == later:
        return
    half = panels.shape[1] // 2  # a task takes a panel from each half, so that a thread reads two unbroken streams
    (group, first), (next_group, next_first) = divmod(item, half), divmod(later, half)
    expert, rows = groups[group, 0], slice(groups[group, 1], groups[group, 2])
    own, second, following = panels[expert], first + half, panels[groups[next_group % group_count[0], 0]]
    if len(x[rows]) <= FEW_ROWS:
        ahead = following[next_first], following[next_first + half]
        multiply_pair(y[rows], x[rows], own, first, second, encoding, ahead)
    else:
        multiply_band(y[rows, first * PANEL :], x[rows], own[first], encoding, own[second])
        multiply_band(y[rows, second * PANEL :], x[rows], own[second], encoding, following[next_first])
    for panel in first, second:
        add_bias(y[rows], biases[expert], panel * PANEL, PANEL)


@kernel
def _combine(
    queue: TaskQueue, y: Floats, expert_ids: Ints, held: tuple[int, int], slots: Ints, weights: Floats, out: Floats
) -> None:
    """One task sums a row's slots by their weights. y: [slots, hidden_size or more]. out: [rows, hidden_size]."""
    parallel_for(queue, _combine_row, len(out), (y, expert_ids, held, slots, weights, out))


@inner
def _combine_row(
    row: int, y: Floats, expert_ids: Ints, held: tuple[int, int], slots: Ints, weights: Floats, out: Floats
) -> None:
    sums = out[row]
    for i in range(len(sums)):
        sums[i] = 0
    for place in range(slots.shape[1]):
        if held[0] <= expert_ids[row, place] < held[1]:
            terms, weight = y[slots[row, place]], weights[row, place]
            for i in range(len(sums)):
                sums[i] = multiply_add(terms[i], weight, sums[i])
