"""Every operation in plain torch, for any device and type. Kernels are checked against these, and fall back to them."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import AttentionShape, KVTensors, Linear, PagedAttention, PagedLatentAttention
from ..experts import Activation, Experts, ExpertWeights, Router, Routing
from ..gated_delta import DeltaShape, DeltaWeights, GatedDelta
from ..latent import LatentShape
from ..lazy_matrix import LazyMatrix
from ..lora import Lora, LoraShape
from ..quantization import QuantizedWeight
from . import pointwise
from .attention import PlainAttention, empty_kv
from .experts import PlainExperts, PlainRouter
from .gated_delta import PlainGatedDelta
from .latent import PlainLatentAttention
from .linear import PlainLinear, QuantizedLinear
from .lora import PlainLora


class PlainOps:
    """The computing methods of `Ops`. A device's subclass adds its memory, and the `sample` that suits its noise."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    graph_sizes: tuple[int, ...] = ()  # attention reads its rows' positions on the host, which no graph can do
    fp8_arithmetic = False  # whether inputs are rounded to FP8, for the weights that allow it

    fused_add_rms_norm = staticmethod(pointwise.fused_add_rms_norm)
    rms_norm = staticmethod(pointwise.rms_norm)
    qk_norm = staticmethod(pointwise.qk_norm)
    act_and_mul = staticmethod(pointwise.act_and_mul)
    sigmoid_gate = staticmethod(pointwise.sigmoid_gate)
    soft_cap = staticmethod(pointwise.soft_cap)
    log_softmax = staticmethod(pointwise.log_softmax)

    def linear(self, weight: Tensor | LazyMatrix, bias: Tensor | None = None) -> Linear:
        return PlainLinear(weight[:], bias, self.device, self.dtype)

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None = None) -> Linear:
        return QuantizedLinear(self._adapted(weight), bias, self.device, self.dtype)

    def lora(self, shape: LoraShape) -> Lora:
        return PlainLora(shape)

    def empty_lora_factors(self, slots: int, numbers: int) -> Tensor:
        return torch.empty(slots, numbers, dtype=self.dtype, device=self.device)

    def encode_lora_factors(self, numbers: Tensor) -> Tensor:
        return numbers

    def router(self, weight: Tensor, bias: Tensor | None, routing: Routing) -> Router:
        return PlainRouter(weight, bias, routing, self.device)

    def experts(self, held: range, read: Callable[[int], ExpertWeights], activation: Activation) -> Experts:
        return PlainExperts(held, self._adapted_reader(read), activation, self.device, self.dtype)

    def empty_kv(self, layers: int, blocks: int, kv_heads: int, head_size: int) -> KVTensors:
        return empty_kv(layers, blocks, kv_heads, head_size, self.kv_dtype, self.device)

    def paged_attention(self, shape: AttentionShape) -> PagedAttention:
        return PlainAttention(shape)

    def latent_attention(self, shape: LatentShape, expansion: Tensor) -> PagedLatentAttention:
        return PlainLatentAttention(shape, expansion, self.device, self.dtype)

    def gated_delta(self, shape: DeltaShape, weights: DeltaWeights) -> GatedDelta:
        return PlainGatedDelta(shape, weights, self.device)

    def _adapted(self, weight: QuantizedWeight) -> QuantizedWeight:
        """The weight, with `fp8_activations` set only if this device does round its inputs."""
        rounds = weight.fp8_activations and weight.element == "fp8" and self.fp8_arithmetic
        return weight._replace(fp8_activations=rounds)

    def _adapted_reader(self, read: Callable[[int], ExpertWeights]) -> Callable[[int], ExpertWeights]:
        def read_adapted(expert: int) -> ExpertWeights:
            gate_up, down, *_ = weights = read(expert)
            gate_up, down = (each if isinstance(each, Tensor) else self._adapted(each) for each in (gate_up, down))
            return weights._replace(gate_up=gate_up, down=down)

        return read_adapted
