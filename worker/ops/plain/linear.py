"""Linear layers that torch multiplies: with cuBLAS, on a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantization import QuantizedWeight
from .attention import FP8

_PIECE_OUTPUTS = 1024  # dequantised at a time, to bound the copies in float32

FP8_STEP = 1 / torch.finfo(FP8).max
"""A block of activations has this share of its largest size as its scale."""

LEAST_FP8_SCALE = 1e-30  # for a block of zeros


def round_to_fp8(x: Tensor, block: int) -> Tensor:
    """Rounds activations to FP8, with a scale for each `block` of a row. Gives what they then stand for, in float32."""
    block = min(block, x.shape[1])
    blocks = torch.unflatten(F.pad(x.float(), (0, -x.shape[1] % block)), 1, (-1, block))
    scales = (blocks.abs().amax(2, keepdim=True) * FP8_STEP).clamp(min=LEAST_FP8_SCALE)
    return ((blocks * scales.reciprocal()).to(FP8).float() * scales).flatten(1)[:, : x.shape[1]]


class PlainLinear:
    """A `Linear` that holds its weight in the activations' type."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        self.weight = weight.contiguous().to(device, dtype, copy=True)
        self.bias = None if bias is None else bias.to(device, dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def embedding(self, indices: Tensor) -> Tensor:
        held = indices.clamp(0, len(self.weight) - 1)
        return F.embedding(held, self.weight) * (held == indices)[:, None]


class QuantizedLinear:
    """A `Linear` that keeps its weight packed, and dequantizes a piece at a time to multiply.

    If the weight has `fp8_activations` it rounds its inputs too, and multiplies in float32, as FP8 arithmetic does.
    """

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        self.weight, self._dtype = weight.to(device), dtype
        self.bias = None if bias is None else bias.to(device, dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        pieces = torch.split(torch.arange(self.weight.shape[0], device=x.device), _PIECE_OUTPUTS)
        if self.weight.fp8_activations:
            x = round_to_fp8(x, self.weight.block[1])
        y = torch.cat([F.linear(x, self.weight.dequantize(piece).to(x.dtype)) for piece in pieces], dim=1)
        return (y if self.bias is None else y.add_(self.bias)).to(self._dtype)

    def embedding(self, indices: Tensor) -> Tensor:
        held = indices.clamp(0, self.weight.shape[0] - 1)
        return (self.weight.dequantize(held) * (held == indices)[:, None]).to(self._dtype)
