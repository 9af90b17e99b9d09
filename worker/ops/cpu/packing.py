"""Rearranges a weight into the panels that `simd` multiplies, and quantises it on the way if asked."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantization import GROUP, quantize
from .simd import PANEL
from .storage import Arena

_PIECE_WEIGHTS = 1 << 17  # packed at a time, so that the copies stay in the cache and add nothing to peak memory


def pack(weight: Tensor, dtype: torch.dtype, arena: Arena) -> Tensor:
    """[outputs, inputs] -> [panels, rows, PANEL].

    Zeros pad the weight to an even number of panels, so that they pair up.
    """
    outputs, inputs = weight.shape
    rows = -(-inputs // GROUP) * (GROUP + 2) if dtype == torch.int8 else inputs
    panels = arena.take((2 * -(-outputs // (2 * PANEL)), rows, PANEL), dtype)
    count = max(_PIECE_WEIGHTS // (inputs * PANEL), 1)
    for first in range(0, len(panels), count):
        target, piece = panels[first : first + count], weight[first * PANEL : (first + count) * PANEL].detach()
        piece = F.pad(piece, (0, 0, 0, len(target) * PANEL - len(piece))).reshape(len(target), PANEL, inputs)
        if dtype == torch.int8:
            _place_quantized(piece, target.view(len(target), -1, GROUP + 2, PANEL))
        else:
            _place(piece, target)
    return panels


def _place_quantized(source: Tensor, groups: Tensor) -> None:
    """[panels, PANEL, inputs] into [panels, groups, 2 + GROUP, PANEL], where two rows hold a group's scales."""
    values, scales = quantize(source)
    _place(scales, groups[:, :, :2].flatten(2).view(torch.bfloat16))
    groups[:, :, 2:] = values.permute(0, 2, 3, 1)


def _place(source: Tensor, target: Tensor) -> None:
    """Copies `source`, [panels, PANEL, rows], transposed into `target`, [panels, rows, PANEL]."""
    if target.dtype == torch.bfloat16:  # two weights share a word, which one shift and one mask take apart
        torch.unflatten(target, 2, (-1, 2)).copy_(torch.unflatten(source, 1, (2, -1)).permute(0, 3, 2, 1))
    else:
        target.copy_(source.transpose(1, 2))
