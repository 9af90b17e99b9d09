"""Linear layers that torch multiplies: with cuBLAS, on a GPU."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantization import QuantizedWeight
from .attention import FP8

_PIECE_OUTPUTS = 1024  # dequantised at a time, to bound the copies in float32

FP8_STEP = 1 / torch.finfo(FP8).max
"""The scale of a block of activations is its largest absolute value times this."""

LEAST_FP8_SCALE = 1e-30  # for a block of zeros


def round_to_fp8(x: Tensor, block: int) -> Tensor:
    """Rounds activations to FP8, with a scale for each `block` of a row. Gives what they then stand for, in float32."""
    block = min(block, x.shape[1])
    blocks = torch.unflatten(F.pad(x.float(), (0, -x.shape[1] % block)), 1, (-1, block))
    scales = (blocks.abs().amax(2, keepdim=True) * FP8_STEP).clamp(min=LEAST_FP8_SCALE)
    return ((blocks * scales.reciprocal()).to(FP8).float() * scales).flatten(1)[:, : x.shape[1]]


def look_up(indices: Tensor, num_rows: int, read_rows: Callable[[Tensor], Tensor]) -> Tensor:
    """The rows of a table at these indices, with zeros for an index that is out of range."""
    held = indices.clamp(0, num_rows - 1)
    return read_rows(held) * (held == indices)[:, None]


class PlainLinear:
    """A `Linear` that holds its weight in the activations' type."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        self.weight = weight.contiguous().to(device, dtype, copy=True)
        self.bias = None if bias is None else bias.to(device, dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def embedding(self, indices: Tensor) -> Tensor:
        return look_up(indices, len(self.weight), lambda held: F.embedding(held, self.weight))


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
        return look_up(indices, self.weight.shape[0], self.weight.dequantize).to(self._dtype)
