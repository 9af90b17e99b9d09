"""A mixture's router, in two launches: the product for its logits, and then the choice of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..experts import Routing
from ..plain.experts import PlainRouter
from .device import DeviceProperties
from .linear import launch_product, multiply, share_of, sum_parts
from .matrix_spec import MatrixSpec
from .pointwise import sigmoid
from .product import Product, tensors_of
from .tiling import Launcher, Tunable, padded, warps_for

_SPLITS = 8  # of the inputs, in any batch, since a router has too few outputs to occupy the card


class CudaRouter:
    """A `Router` on a GPU. It has one tiling, so a row's choice never depends on its batch."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        routing: Routing,
        device: torch.device,
        dtype: torch.dtype,
        properties: DeviceProperties,
        launcher: Launcher,
    ) -> None:
        plain = PlainRouter(weight, bias, routing, device)
        self._routing, self._vectors = routing, (plain.score_bias, plain.expert_scales)
        # Products of 16-bit numbers are exact in float32, so tensor cores serve if the weight needs no rounding.
        held = plain.weight.to(dtype if weight.dtype == dtype else torch.float32).contiguous()
        spec = MatrixSpec.of(held, plain.bias)
        self._product, self._launcher = Product(spec, tensors_of(held, plain.bias), properties), launcher
        self._tunable = Tunable(f"router {spec}", multiply, self._product.tilings(held.dtype, False)[0], ["rows"])

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        (rows, inputs), experts, routing = x.shape, self._product.spec.outputs, self._routing
        share = share_of(inputs, _SPLITS)
        parts = x.new_empty(triton.cdiv(inputs, share), rows, experts, dtype=torch.float32)
        launch_product(self._launcher, self._tunable, self._product, x, parts, share)
        expert_ids, weights = (x.new_empty(rows, routing.top_k, dtype=each) for each in (torch.int32, torch.float32))
        _choose_experts[(rows,)](
            *(expert_ids, weights, parts, *self._vectors, len(parts), experts, padded(experts)),
            *(routing.top_k, routing.renormalize, routing.scoring, routing.groups, routing.top_groups),
            num_warps=warps_for(padded(experts)),
        )
        return expert_ids, weights


@triton.jit
def _choose_experts(
    expert_ids: tl.tensor,
    weights: tl.tensor,
    parts: tl.tensor,
    score_bias: tl.tensor,
    expert_scales: tl.tensor,
    SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    """One program turns a row's logits into its experts and their weights, as `Routing` describes.

    expert_ids, weights: [rows, TOP_K]. parts: [SPLITS, rows, EXPERTS]. score_bias, expert_scales: [EXPERTS].
    """
    expert = tl.arange(0, LANES)
    inside, logits = expert < EXPERTS, sum_parts(parts, expert, EXPERTS, SPLITS)
    # A row that pads a step may hold anything, and must still get experts that exist.
    logits = tl.where(inside, tl.where(tl.abs(logits) < float("inf"), logits, 0), -float("inf"))
    if SCORING == "softmax":
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(logits)
    ranked = tl.where(inside, scores + tl.load(score_bias + expert, inside, other=0), -float("inf"))
    if TOP_GROUPS < GROUPS:
        ranked = _keep_best_groups(ranked, expert // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS)

    place = tl.full([LANES], TOP_K, tl.int32)
    for each in range(TOP_K):
        is_best = expert == _first_best(ranked, expert)
        place, ranked = tl.where(is_best, each, place), tl.where(is_best, -float("inf"), ranked)
    chosen, at = place < TOP_K, tl.program_id(0).to(tl.int64) * TOP_K + place
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0)) + 1e-20
    tl.store(expert_ids + at, expert, chosen)
    tl.store(weights + at, scores * tl.load(expert_scales + expert, inside), chosen)


@triton.jit
def _keep_best_groups(ranked: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """`ranked`, with -inf for the experts of all but the best groups. `group` is each expert's."""
    expert, sums = tl.arange(0, ranked.shape[0]), tl.full(ranked.shape, -float("inf"), tl.float32)
    for each in range(GROUPS):
        own = tl.where(group == each, ranked, -float("inf"))
        second = tl.max(tl.where(expert == _first_best(own, expert), -float("inf"), own))
        sums = tl.where(group == each, tl.max(own) + second, sums)
    for _ in range(TOP_GROUPS):
        sums = tl.where(group == _first_best(sums, group), -float("inf"), sums)
    return tl.where(sums == -float("inf"), ranked, -float("inf"))


@triton.jit
def _first_best(scores: tl.tensor, labels: tl.tensor) -> tl.tensor:
    """The least of the labels that have the highest score."""
    return tl.min(tl.where(scores == tl.max(scores), labels, scores.shape[0]))
