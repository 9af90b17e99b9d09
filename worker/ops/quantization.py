"""Rounds weights to int8. Each group of an output's consecutive inputs has a scale of its own."""

import torch.nn.functional as F
from torch import Tensor

GROUP = 32
"""Weights that share a scale."""

GROUP_BYTES = GROUP + 2
"""The memory that a group takes, with its scale."""

_LEAST_SCALE = 1e-30  # for a group of zeros


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[..., inputs] -> int8 [..., groups, GROUP] and their scales in bfloat16. Zeros fill the last group."""
    groups = F.pad(weight, (0, -weight.shape[-1] % GROUP)).float().reshape(*weight.shape[:-1], -1, GROUP)
    scales = (groups.abs().amax(-1) / 127).clamp_(min=_LEAST_SCALE).bfloat16()  # too fine to round a weight past 127
    return (groups / scales[..., None].float()).round_().char(), scales
