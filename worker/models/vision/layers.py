"""The parts that vision towers are made of. One rank holds each of them whole."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops import Linear
from ...ops.cpu import CpuOps
from ...ops.plain.linear import PlainLinear
from ..loader import Loader

GELUS = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}
"""torch's `approximate` for each `hidden_act` that is implemented."""


class Dense(NamedTuple):
    """A linear layer, and the work that it does for one row."""

    multiply: Linear
    flops: int

    @classmethod
    def of(cls, loader: Loader, weight: Tensor, bias: Tensor | None = None) -> "Dense":
        """A GPU multiplies with cuBLAS even under `--reproducible`, since no two images ever share a product."""
        ops = loader.ops
        linear = (
            ops.linear(weight, bias) if isinstance(ops, CpuOps) else PlainLinear(weight, bias, ops.device, ops.dtype)
        )
        return cls(linear, 2 * weight.numel())

    @classmethod
    def read(cls, loader: Loader, names: Sequence[str], outputs: int, inputs: int) -> "Dense":
        """Reads layers with biases, one under another. A quantised one is unpacked."""
        weight = torch.cat([loader.matrix(name, (outputs, inputs)) for name in names])
        return cls.of(loader, weight, torch.cat([loader.checkpoint.read(f"{name}.bias", (outputs,)) for name in names]))

    @classmethod
    def read_convolution(cls, loader: Loader, name: str, shape: tuple[int, ...]) -> "Dense":
        """A convolution whose stride is its size, as the layer that takes each patch's pixels as a row."""
        weight, bias = (
            loader.checkpoint.read(f"{name}.weight", shape),
            loader.checkpoint.read(f"{name}.bias", shape[:1]),
        )
        return cls.of(loader, weight.flatten(1), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.multiply(x.contiguous())


class LayerNorm:
    """Normalises each run of `width` numbers, so a row may hold several patches."""

    def __init__(self, loader: Loader, name: str, width: int, eps: float) -> None:
        self._weight, self._bias = (loader.vector(f"{name}.{part}", width) for part in ("weight", "bias"))
        self._width, self._eps = width, eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.view(-1, self._width), [self._width], self._weight, self._bias, self._eps).view(x.shape)


class Mlp(NamedTuple):
    """down(gelu(up(norm(x))))"""

    norm: LayerNorm
    up: Dense
    down: Dense
    approximate: str

    @property
    def flops(self) -> int:
        return self.up.flops + self.down.flops

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(x)), approximate=self.approximate))


class Block(NamedTuple):
    """x += output(attention(qkv(norm(x)))), and then x += mlp(x)"""

    norm: LayerNorm
    qkv: Dense
    output: Dense
    mlp: Mlp
