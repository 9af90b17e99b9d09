"""Every operation in plain torch, for any device and type. Kernels are checked against these, and fall back to them."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import AttentionShape, KVTensors, Linear, PagedAttention
from ..experts import Activation, Experts, ExpertWeights, Router, Routing
from ..quantization import QuantizedWeight
from . import pointwise
from .attention import PlainAttention, empty_kv
from .experts import PlainExperts, PlainRouter
from .linear import Int8Linear, PlainLinear, QuantizedLinear


class PlainOps:
    """The part of `Ops` that computes, but for `sample`, which goes with a device's kind of noise."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    graph_sizes: tuple[int, ...] = ()  # attention reads its rows' positions on the host, which no graph can do

    fused_add_rms_norm = staticmethod(pointwise.fused_add_rms_norm)
    rms_norm = staticmethod(pointwise.rms_norm)
    qk_norm = staticmethod(pointwise.qk_norm)
    silu_and_mul = staticmethod(pointwise.silu_and_mul)
    act_and_mul = staticmethod(pointwise.act_and_mul)
    soft_cap = staticmethod(pointwise.soft_cap)
    log_softmax = staticmethod(pointwise.log_softmax)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return PlainLinear(weight, bias, self.device, self.dtype)

    def int8_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Int8Linear(weight, bias, self.device, self.dtype)

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None = None) -> Linear:
        return QuantizedLinear(weight, bias, self.device, self.dtype)

    def router(self, weight: Tensor, bias: Tensor | None, routing: Routing) -> Router:
        return PlainRouter(weight, bias, routing, self.device)

    def experts(self, held: range, read: Callable[[int], ExpertWeights], activation: Activation) -> Experts:
        return PlainExperts(held, read, activation, self.device, self.dtype)

    def empty_kv(self, layers: int, blocks: int, kv_heads: int, head_size: int) -> KVTensors:
        return empty_kv(layers, blocks, kv_heads, head_size, self.kv_dtype, self.device)

    def paged_attention(self, shape: AttentionShape) -> PagedAttention:
        return PlainAttention(shape)
