"""Chooses each row's experts, as `Routing` describes."""

import numpy as np
import torch
from torch import Tensor

from ..arrays import Floats, Ints
from ..experts import Routing
from .arithmetic import ONE, ZERO, exponentiate, sigmoid, total
from .jit import inner, kernel, routine
from .linear import PackedLinear
from .packing import exact_dtype
from .storage import Arena
from .thread_pool import TaskQueue, ThreadPool, parallel_for

_LEAST_TOTAL = np.float32(1e-20)  # keeps scores that are all zero from being divided by zero


class CpuRouter:
    """A `Router` on the CPU. Its weight is never rounded, since a small error can change the choice."""

    def __init__(
        self, thread_pool: ThreadPool, arena: Arena, weight: Tensor, bias: Tensor | None, routing: Routing
    ) -> None:
        def held(vector: Tensor | None, default: float) -> Floats:
            return np.full(len(weight), default if vector is None else vector.tolist(), np.float32)

        self._thread_pool, self._top_k = thread_pool, routing.top_k
        self._linear = PackedLinear(thread_pool, arena, weight, bias, exact_dtype(weight))
        self._vectors = held(routing.score_bias, 0), held(routing.expert_scales, 1)
        self._settings = routing.scoring == "softmax", routing.renormalize, routing.groups, routing.top_groups

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, size = self._linear.padded_product(x), (x.shape[0], self._top_k)
        expert_ids, weights = torch.empty(size, dtype=torch.int32), torch.empty(size)
        results = expert_ids.numpy(), weights.numpy()
        self._thread_pool.run(_route, logits.numpy(), *self._vectors, self._settings, *results)
        return expert_ids, weights


@kernel
def _route(
    queue: TaskQueue,
    logits: Floats,
    score_bias: Floats,
    expert_scales: Floats,
    settings: tuple[bool, bool, int, int],
    expert_ids: Ints,
    weights: Floats,
) -> None:
    """One task chooses a row's experts and their weights, and overwrites its logits.

    logits: [rows, experts or more]. score_bias, expert_scales: [experts]. expert_ids, weights: [rows, top_k].
    settings: whether the scores are a softmax, whether they are renormalised, the groups, and how many are kept.
    """
    parallel_for(queue, _route_row, len(logits), (logits, score_bias, expert_scales, settings, expert_ids, weights))


@routine
def _route_row(
    row: int,
    logits: Floats,
    score_bias: Floats,
    expert_scales: Floats,
    settings: tuple[bool, bool, int, int],
    expert_ids: Ints,
    weights: Floats,
) -> None:
    is_softmax, renormalize, groups, top_groups = settings
    scores, chosen = logits[row][: len(score_bias)], expert_ids[row]
    _score(scores, is_softmax)
    ranked = np.empty(len(scores), np.float32)
    for expert in range(len(scores)):
        ranked[expert] = scores[expert] + score_bias[expert]
    if top_groups < groups:
        _drop_groups(ranked, groups, top_groups)
    _choose_best(ranked, chosen)
    mass = ZERO
    for expert in chosen:
        mass += scores[expert]
    divisor = mass + _LEAST_TOTAL if renormalize else ONE
    for place in range(len(chosen)):
        weights[row, place] = scores[chosen[place]] / divisor * expert_scales[chosen[place]]


@routine
def _score(logits: Floats, is_softmax: bool) -> None:
    if is_softmax:
        exponentiate(logits, ONE)
        mass = total(logits)
        for i in range(len(logits)):
            logits[i] /= mass
    else:
        for i in range(len(logits)):
            logits[i] = sigmoid(logits[i])


@routine
def _drop_groups(ranked: Floats, groups: int, top_groups: int) -> None:
    """Rules out the experts of all but the `top_groups` groups whose two best have the highest sum."""
    size, sums, order = len(ranked) // groups, np.empty(groups, np.float32), np.empty(max(groups, 2), np.int32)
    for group in range(groups):
        members = ranked[group * size : (group + 1) * size]
        _choose_best(members, order[:2])
        sums[group] = members[order[0]] + members[order[1]]
    _choose_best(sums, order)
    for group in order[top_groups:]:
        for expert in range(group * size, (group + 1) * size):
            ranked[expert] = -np.inf


@inner
def _choose_best(scores: Floats, chosen: Ints) -> None:
    """Fills `chosen` with the indices of the highest scores, best first, and the earlier first of two that are tied.

    It is an insertion sort, so the indices are distinct and in range even if the scores are NaN.
    """
    for index in range(len(scores)):
        place = min(index, len(chosen))
        while place and scores[index] > scores[chosen[place - 1]]:
            if place < len(chosen):
                chosen[place] = chosen[place - 1]
            place -= 1
        if place < len(chosen):
            chosen[place] = index
