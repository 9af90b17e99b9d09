"""Stacks several projections into as few matrices as their formats allow, with no rounding."""

import math
from collections.abc import Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.quantization import QuantizedWeight
from .matrix import HostWeight
from .scales import with_block_height


def stack(parts: Sequence[HostWeight]) -> list[HostWeight]:
    """Concatenates consecutive matrices that have the same format, so that each run takes one product."""
    if len(parts) == 1:
        return list(parts)
    runs = [list(run) for _, run in groupby(parts, _kind)]
    return [HostWeight(_concatenate([part.weight for part in run]), run[0].input_order) for run in runs]


def pad_outputs(weight: Tensor | QuantizedWeight, rows: int) -> Tensor | QuantizedWeight:
    """Appends `rows` rows of zeros to a weight."""
    if isinstance(weight, Tensor):
        return F.pad(weight, (0, 0, 0, rows))
    blocks = -(-(weight.shape[0] + rows) // weight.block[0]) - len(weight.scales)
    return weight._replace(
        values=F.pad(weight.values.view(torch.uint8), (0, 0, 0, rows)).view(weight.values.dtype),
        scales=F.pad(weight.scales, (0, 0, 0, blocks)),
        zero_points=None if weight.zero_points is None else F.pad(weight.zero_points, (0, 0, 0, blocks)),
    )


def _kind(part: HostWeight) -> object:
    """What matrices must have in common to be stacked."""
    weight, order = part
    if isinstance(weight, Tensor):
        return None
    listed_order = None if order is None else order.tolist()
    return weight.element, weight.block[1], weight.zero_points is None, weight.fp8_activations, listed_order


def _concatenate(weights: Sequence[Tensor | QuantizedWeight]) -> Tensor | QuantizedWeight:
    if floats := [weight for weight in weights if isinstance(weight, Tensor)]:
        return torch.cat(floats)
    packed = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    # Each must begin where a block does, and only the last may end inside one.
    height = math.gcd(*(weight.block[0] for weight in packed), *(weight.shape[0] for weight in packed[:-1]))
    packed = [with_block_height(weight, height) for weight in packed]
    zero_points = [weight.zero_points for weight in packed if weight.zero_points is not None]
    return packed[0]._replace(
        values=torch.cat([weight.values for weight in packed]),
        scales=torch.cat([weight.scales for weight in packed]),
        zero_points=torch.cat(zero_points) if zero_points else None,
    )
