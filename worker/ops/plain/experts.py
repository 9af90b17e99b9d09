"""Routing and experts in plain torch. The experts run one by one, and wait for the device to learn their rows."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Linear
from ..experts import Activation, ExpertWeights, Routing
from ..quantization import QuantizedWeight
from .linear import PlainLinear, QuantizedLinear
from .pointwise import act_and_mul, widened


class PlainRouter:
    """A `Router` that holds its tensors in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, routing: Routing, device: torch.device) -> None:
        def held(vector: Tensor | None, default: float) -> Tensor:
            return (torch.full([len(weight)], default) if vector is None else vector).to(device, torch.float32)

        self.routing = routing
        self.weight, self.bias = weight.to(device, torch.float32, copy=True), held(bias, 0)
        self.score_bias, self.expert_scales = held(routing.score_bias, 0), held(routing.expert_scales, 1)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, routing = F.linear(x.float(), self.weight, self.bias), self.routing
        scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
        ranked = scores + self.score_bias
        if routing.top_groups < routing.groups:
            by_group = ranked.view(len(x), routing.groups, -1)
            dropped = _best_first(by_group.topk(2).values.sum(-1))[:, routing.top_groups :]
            by_group.scatter_(1, dropped[:, :, None].expand(-1, -1, by_group.shape[2]), -torch.inf)
        expert_ids = _best_first(ranked)[:, : routing.top_k]
        weights = scores.gather(1, expert_ids)
        if routing.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return expert_ids.int().contiguous(), weights * self.expert_scales[expert_ids]


def _best_first(scores: Tensor) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)


class PlainExperts:
    """`Experts` as two linear layers each."""

    def __init__(
        self,
        held: range,
        read: Callable[[int], ExpertWeights],
        activation: Activation,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        def linear(weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Linear:
            if isinstance(weight, QuantizedWeight):
                return QuantizedLinear(weight, bias, device, dtype)
            return PlainLinear(weight, bias, device, dtype)

        self._activation = activation
        self._linears = {
            expert: (linear(each.gate_up, each.gate_up_bias), linear(each.down, each.down_bias))
            for expert, each in zip(held, map(read, held), strict=True)
        }

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        total = widened(torch.zeros_like(x))
        for expert in sorted(self._linears.keys() & expert_ids.flatten().tolist()):
            (gate_up, down), (rows, places) = self._linears[expert], torch.where(expert_ids == expert)
            total[rows] += down(act_and_mul(gate_up(x[rows]), self._activation)) * weights[rows, places, None]
        return total.to(x.dtype)
