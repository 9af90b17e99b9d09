"""Puts the kernels and a device together as `Ops`, and shares out the card's memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import AttentionShape, Linear
from . import pointwise
from .attention import CudaAttention
from .device import Device
from .quantised import Int8Matrix
from .sample import sample

SPARE_BYTES = 512 << 20
"""For what a rehearsal does not show: the driver's copy of each graph, kernels loaded later, and fragmentation."""


class CublasMatrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def lookup(self, indices: Tensor) -> Tensor:
        held = indices.clamp(0, len(self.weight) - 1)
        return F.embedding(held, self.weight) * (held == indices)[:, None]


class CudaOps:
    default_sequences = 256
    default_step_tokens = 8192
    default_drafts = 0
    lookahead = 1
    graph_sizes: tuple[int, ...] = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))

    add_norm = staticmethod(pointwise.add_norm)
    norm_heads = staticmethod(pointwise.norm_heads)
    gate = staticmethod(pointwise.gate)
    sample = staticmethod(sample)

    def __init__(self, device: Device, dtype: torch.dtype, memory_fraction: float, quantised: bool = False) -> None:
        self.device = device.place
        self.dtype = dtype
        self.weight_dtype = torch.int8 if quantised else dtype
        self._device = device
        self._share_bytes = int(memory_fraction * device.card.memory_bytes)
        self._latest_kv_bytes = 0

    def free_bytes(self) -> int:
        """Others on the card count against what is free, and not against this worker's share."""
        return max(min(self._device.free_bytes(), self._share_bytes - self._device.held_bytes()) - SPARE_BYTES, 0)

    def kv_budget_bytes(self, context_bytes: int, rehearse: Callable[[], None]) -> int:
        """A rehearsal builds a whole runner, graphs and tables included. Only its small pool of KV is not to count."""
        working_bytes = self._device.transient_bytes(rehearse) - self._latest_kv_bytes
        return self.free_bytes() - working_bytes

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        place = self.device, self.dtype
        if self.weight_dtype == torch.int8:
            return Int8Matrix(weight, bias, *place)
        return CublasMatrix(weight.contiguous().to(*place), None if bias is None else bias.to(*place))

    def paged_attention(self, shape: AttentionShape, blocks: int) -> CudaAttention:
        kv = CudaAttention(shape, blocks, self.dtype, self._device)
        self._latest_kv_bytes = kv.keys.nbytes + kv.values.nbytes
        return kv

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return self._device.upload(array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._device.download(tensor)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._device.capture(function)
