"""Finds out which kernels a model uses, by running one step of it on `Ops` that only note what they are asked."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from ....protocol.generation import Generate, Sampling, Stopping
from ....protocol.prompt import Prompt
from ...ops import AttentionMetadata, AttentionShape, LayerKV, Linear, PagedAttention, PagedLatentAttention
from ...ops.cuda.device import DeviceProperties
from ...ops.cuda.gated_delta import fla_version
from ...ops.cuda.matrix_spec import MatrixSpec
from ...ops.cuda.plain_ops import PlainCudaOps
from ...ops.cuda.torch_products import TorchProducts
from ...ops.dtypes import type_name
from ...ops.experts import Activation, Experts, ExpertWeights, Router, Routing
from ...ops.gated_delta import DeltaShape, DeltaState, DeltaWeights, GatedDelta, UnplannedDelta
from ...ops.latent import LatentShape
from ...ops.lazy_matrix import LazyMatrix
from ...ops.lora import Lora, LoraBatch, LoraShape
from ...ops.plain.attention import Unplanned
from ...ops.quantization import QuantizedWeight
from ...ops.state import StateMetadata
from ..model_source import ModelSource
from .outline import build_outline, small_engine
from .uses import (
    ActivationUse,
    AttentionUse,
    DeltaUse,
    ExpertsUse,
    GateUse,
    LatentUse,
    LinearUse,
    LoraUse,
    NormUse,
    RouterUse,
    SoftCapUse,
    Use,
)


@torch.inference_mode()
def record_uses(source: ModelSource, dtype: torch.dtype, properties: DeviceProperties, tp_size: int) -> tuple[Use, ...]:
    """The uses of all the ranks, whose shapes and blocks may differ. Each records all, so they share a verdict."""
    ops = _RecordingOps(properties, dtype, source.settings.reproducible)
    for rank in range(tp_size):
        engine = small_engine(build_outline(source, ops, tp_size, rank), source.settings.adapter_store is not None)
        engine.run([Generate(0, Prompt([0]), Sampling(), Stopping(1))])
    return tuple(dict.fromkeys(ops.uses))


class _Host:
    """The part of a `Device` that a recording needs. It has the card's properties, and the host's memory."""

    place = torch.device("cpu")

    def __init__(self, properties: DeviceProperties) -> None:
        self.properties = properties

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return torch.tensor(array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: tensor

    def copy_stream(self) -> AbstractContextManager[None]:
        return nullcontext()


class _RecordingOps(PlainCudaOps):
    """Each operation gives zeros. A weight is noted when it multiplies, so one that is only looked up never is."""

    def __init__(self, properties: DeviceProperties, dtype: torch.dtype, reproducible: bool) -> None:
        host: Any = _Host(properties)
        super().__init__(host, dtype, 1)
        self.uses: list[Use] = []
        self._reproducible, self._torch_products = reproducible, TorchProducts(properties, dtype, reproducible)
        norms = self._fused_add_rms_norm, self._rms_norm, self._qk_norm
        pointwise = *norms, self._act_and_mul, self._sigmoid_gate, self._soft_cap
        vars(self).update({method.__name__.removeprefix("_"): method for method in pointwise})

    def linear(self, weight: Tensor | LazyMatrix, bias: Tensor | None = None) -> Linear:
        return _Linear(self, MatrixSpec.of(weight[:], bias), ["linear"] if self._reproducible else [])

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None = None) -> Linear:
        spec = MatrixSpec.of(self._adapted(weight), bias)
        scaled = self._torch_products.scaled_mm(spec)
        return _Linear(self, spec, ["quantized_linear", "scaled_mm"] if scaled else ["quantized_linear"])

    def lora(self, shape: LoraShape) -> Lora:
        def add(y: Tensor, x: Tensor, batch: LoraBatch, first_part: int) -> None:
            self.uses.append(LoraUse("lora", shape))

        return add

    def router(self, weight: Tensor, bias: Tensor | None, routing: Routing) -> Router:
        bare = routing._replace(score_bias=None, expert_scales=None)
        use = RouterUse("router", MatrixSpec.of(weight, bias), type_name(weight.dtype), bare)

        def route(x: Tensor) -> tuple[Tensor, Tensor]:
            self.uses.append(use)
            return torch.zeros(len(x), routing.top_k, dtype=torch.int32), torch.zeros(len(x), routing.top_k)

        return route

    def experts(self, held: range, read: Callable[[int], ExpertWeights], activation: Activation) -> Experts:
        first = self._adapted_reader(read)(held[0])
        specs = MatrixSpec.of(first.gate_up, first.gate_up_bias), MatrixSpec.of(first.down, first.down_bias)
        names = ["experts", "grouped_mm"] if self._torch_products.grouped_mm(specs, len(held)) else ["experts"]

        def run(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            self.uses += [ExpertsUse(name, *specs, activation, len(held), expert_ids.shape[1]) for name in names]
            return torch.zeros_like(x)

        return run

    def paged_attention(self, shape: AttentionShape) -> PagedAttention:
        return _Attention(self, shape)

    def latent_attention(self, shape: LatentShape, expansion: Tensor) -> PagedLatentAttention:
        names = ["latent_attention", "varlen_attn"] if self._torch_products.varlen_attn(shape) else ["latent_attention"]
        return _LatentAttention(self, shape, names)

    def gated_delta(self, shape: DeltaShape, weights: DeltaWeights) -> GatedDelta:
        chunked = [DeltaUse("chunked_delta", shape, fla_version())] if self._torch_products.chunked_delta(shape) else []
        return _GatedDelta(self, [DeltaUse("gated_delta", shape), *chunked])

    def _fused_add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm("fused_add_rms_norm", x, weight)

    def _rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm("rms_norm", x, weight)

    def _qk_norm(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        self._norm("qk_norm", qkv, weight)

    def _norm(self, operation: str, x: Tensor, weight: Tensor) -> Tensor:
        self.uses.append(NormUse(operation, x.shape[1], tuple(weight.shape), type_name(weight.dtype)))
        return x.new_zeros(x.shape)

    def _act_and_mul(self, x: Tensor, activation: Activation) -> Tensor:
        self.uses.append(ActivationUse("act_and_mul", x.shape[1], activation))
        return x.new_zeros(len(x), x.shape[1] // 2)

    def _sigmoid_gate(self, x: Tensor, gates: Tensor) -> None:
        self.uses.append(GateUse("sigmoid_gate", x.shape[1], gates.shape[1]))

    def _soft_cap(self, x: Tensor, cap: float) -> None:
        self.uses.append(SoftCapUse("soft_cap", x.shape[1], cap))


class _Linear:
    def __init__(self, ops: _RecordingOps, spec: MatrixSpec, operations: list[str]) -> None:
        self._ops, self._spec, self._operations = ops, spec, operations

    def __call__(self, x: Tensor) -> Tensor:
        self._ops.uses += [LinearUse(operation, self._spec) for operation in self._operations]
        return x.new_zeros(len(x), self._spec.outputs)

    def embedding(self, indices: Tensor) -> Tensor:
        return torch.zeros(len(indices), self._spec.inputs, dtype=self._ops.dtype)


class _Attention(Unplanned):
    def __init__(self, ops: _RecordingOps, shape: AttentionShape) -> None:
        self._ops, self._shape, self._rotary_size = ops, shape, shape.head_size

    def rotate_and_store(self, qkv: Tensor, cos_sin_cache: Tensor, kv: LayerKV, metadata: AttentionMetadata) -> None:
        self._rotary_size = 2 * cos_sin_cache.shape[2]

    def attend(
        self,
        qkv: Tensor,
        kv: LayerKV,
        metadata: AttentionMetadata,
        window: int,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The window is left out, since every use is checked with one and without."""
        optional = (each is not None for each in (sinks, metadata.last_keys, metadata.rotary_rows))
        use = AttentionUse("paged_attention", self._shape, qkv.shape[1], self._rotary_size, scale, *optional)
        self._ops.uses.append(use)
        return qkv.new_zeros(len(qkv), self._shape.heads * self._shape.head_size)


class _LatentAttention(Unplanned):
    def __init__(self, ops: _RecordingOps, shape: LatentShape, operations: list[str]) -> None:
        self._ops, self._shape, self._operations = ops, shape, operations

    def rotate_and_store(self, *arguments: object, **keywords: object) -> None:
        """It is checked together with `attend`."""

    def attend(self, queries: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float) -> Tensor:
        self._ops.uses += [LatentUse(operation, self._shape) for operation in self._operations]
        return queries.new_zeros(len(queries), self._shape.heads * self._shape.value_size)


class _GatedDelta(UnplannedDelta):
    def __init__(self, ops: _RecordingOps, uses: list[DeltaUse]) -> None:
        self._ops, self._uses = ops, uses

    def __call__(self, qkvz: Tensor, ba: Tensor, state: DeltaState, metadata: StateMetadata, plan: Tensor) -> Tensor:
        self._ops.uses += self._uses
        return qkvz.new_zeros(len(qkvz), self._uses[0].shape.value_width)
