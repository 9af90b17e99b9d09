"""Linear layers that torch multiplies: with cuBLAS, on a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantization import GROUP, QuantizedWeight, quantize

_PIECE_OUTPUTS = 1024  # quantised or dequantised at a time, to bound the copies in float32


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


class Int8Linear:
    """A `Linear` that holds its weight as `quantize` rounds it, and dequantizes a piece at a time to multiply."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        (outputs, self._inputs), self._dtype = weight.shape, dtype
        groups = -(-self._inputs // GROUP)
        self.weight = torch.empty(outputs, groups, GROUP, dtype=torch.int8, device=device)
        self.scales = torch.empty(outputs, groups, dtype=torch.bfloat16, device=device)
        self.bias = None if bias is None else bias.to(device, dtype, copy=True)
        self._pieces = [slice(first, first + _PIECE_OUTPUTS) for first in range(0, outputs, _PIECE_OUTPUTS)]
        for piece in self._pieces:
            self.weight[piece], self.scales[piece] = quantize(weight[piece].to(device))

    def __call__(self, x: Tensor) -> Tensor:
        y = torch.cat([F.linear(x, self._dequantize(piece)) for piece in self._pieces], dim=1)
        return y if self.bias is None else y.add_(self.bias)

    def embedding(self, indices: Tensor) -> Tensor:
        held = indices.clamp(0, len(self.weight) - 1)
        return (self._dequantize(held) * (held == indices)[:, None]).contiguous()

    def _dequantize(self, outputs: slice | Tensor) -> Tensor:
        weight = self.weight[outputs] * self.scales[outputs, :, None].float()
        return weight.flatten(1)[:, : self._inputs].to(self._dtype)


class QuantizedLinear:
    """A `Linear` that keeps its weight packed, and dequantizes a piece at a time to multiply."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        self.weight, self._dtype = weight.to(device), dtype
        self.bias = None if bias is None else bias.to(device, dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        pieces = torch.split(torch.arange(self.weight.shape[0], device=x.device), _PIECE_OUTPUTS)
        y = torch.cat([F.linear(x, self.weight.dequantize(piece).to(self._dtype)) for piece in pieces], dim=1)
        return y if self.bias is None else y.add_(self.bias)

    def embedding(self, indices: Tensor) -> Tensor:
        held = indices.clamp(0, self.weight.shape[0] - 1)
        return (self.weight.dequantize(held) * (held == indices)[:, None]).to(self._dtype)
