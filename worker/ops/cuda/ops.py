"""Puts the kernels in place of the plain operations, except for any that has failed the self-check."""

import functools
import hashlib
from collections.abc import Callable, Collection
from pathlib import Path

import torch
import triton
from torch import Tensor

from .. import AttentionShape, Linear, PagedAttention, PagedLatentAttention
from ..experts import Activation, Experts, ExpertWeights, Router, Routing
from ..gated_delta import DeltaShape, DeltaWeights, GatedDelta
from ..latent import LatentShape
from ..lazy_matrix import LazyMatrix
from ..lora import Lora, LoraShape
from ..plain.linear import PlainLinear, QuantizedLinear
from ..quantization import QuantizedWeight
from . import pointwise
from .attention import CudaAttention
from .device import Device
from .experts import CudaExperts
from .gated_delta import CudaGatedDelta, chunked_rule
from .latent import CudaLatentAttention
from .linear import TiledLinear
from .lora import CudaLora
from .matrix_spec import MatrixSpec
from .plain_ops import PlainCudaOps
from .product import ROW_CLASSES
from .router import CudaRouter
from .sample import sample
from .tiling import Launcher
from .torch_products import ScaledLinear, TorchProducts

_NEEDED_BY_GRAPHS = {"graphs", "paged_attention", "latent_attention", "gated_delta", "experts", "lora"}

GRAPH_SIZES = (
    *(1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 32)),
    *(size for low in (512, 1024, 2048, 4096) for size in range(low, 2 * low, low // 8)),
    8192,
)
"""Where arithmetic sets a step's time, from 256 rows up, padding adds an eighth at most."""


@functools.cache
def kernels_version() -> str:
    """Changes with anything in the software that could change a kernel's results."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py")))
    return f"{hashlib.sha256(sources).hexdigest()[:16]} torch {torch.__version__} triton {triton.__version__}"


class CudaOps(PlainCudaOps):
    """`Ops` on a GPU, with Triton's kernels and CUDA graphs.

    If `reproducible`, a row's bits do not depend on its batch. Products are then ours too, since cuBLAS's do.
    """

    def __init__(
        self,
        device: Device,
        dtype: torch.dtype,
        memory_fraction: float,
        kv_dtype: torch.dtype | None = None,
        reproducible: bool = False,
        fallbacks: Collection[str] = (),
        launcher: Launcher | None = None,
    ) -> None:
        """`fallbacks` has names of this class's methods, and perhaps "graphs". Those stay as in plain torch.

        It may also have the names of methods of `TorchProducts`. Our own kernels then do their work.
        """
        super().__init__(device, dtype, memory_fraction, kv_dtype)
        self.fallbacks, self._reproducible = tuple(sorted(fallbacks)), reproducible
        self._launcher = launcher or Launcher()
        self._torch_products = TorchProducts(device.properties, dtype, reproducible, self.fallbacks)
        self.graph_sizes = GRAPH_SIZES if _NEEDED_BY_GRAPHS.isdisjoint(fallbacks) else ()
        kernels = {
            "fused_add_rms_norm": pointwise.fused_add_rms_norm,
            "rms_norm": pointwise.rms_norm,
            "qk_norm": pointwise.qk_norm,
            "act_and_mul": pointwise.act_and_mul,
            "sigmoid_gate": pointwise.sigmoid_gate,
            "soft_cap": pointwise.soft_cap,
            "sample": sample,
        }
        if reproducible:
            self.numerics += f" {device.properties.name} {device.properties.capability} {kernels_version()}"
            # Logits come in float32 if another row needs the host, and the order of a kernel's sums follows their type.
            kernels["sample"] = lambda logits, settings: sample(logits.float(), settings)
            kernels["log_softmax"] = pointwise.log_softmax
        vars(self).update({name: kernel for name, kernel in kernels.items() if name not in fallbacks})

    def linear(self, weight: Tensor | LazyMatrix, bias: Tensor | None = None) -> Linear:
        plain = PlainLinear(weight[:], bias, self.device, self.dtype)
        return self._tiled(plain) if self._reproducible else plain

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None = None) -> Linear:
        plain = QuantizedLinear(self._adapted(weight), bias, self.device, self.dtype)
        ours = plain if "quantized_linear" in self.fallbacks else self._tiled(plain)
        if self._torch_products.scaled_mm(MatrixSpec.of(plain.weight, bias)):
            return ScaledLinear(plain, ours, least_block_rows=ROW_CLASSES[1] + 1)
        return ours

    def lora(self, shape: LoraShape) -> Lora:
        if "lora" in self.fallbacks:
            return super().lora(shape)
        return CudaLora(shape, self.device, self.dtype, self._device.properties, self._launcher)

    def router(self, weight: Tensor, bias: Tensor | None, routing: Routing) -> Router:
        if "router" in self.fallbacks:
            return super().router(weight, bias, routing)
        return CudaRouter(weight, bias, routing, self.device, self.dtype, self._device.properties, self._launcher)

    def experts(self, held: range, read: Callable[[int], ExpertWeights], activation: Activation) -> Experts:
        if "experts" in self.fallbacks:
            return super().experts(held, read, activation)
        options = self._device.properties, self._reproducible, self._launcher, self._torch_products
        return CudaExperts(held, self._adapted_reader(read), activation, self.device, self.dtype, *options)

    def paged_attention(self, shape: AttentionShape) -> PagedAttention:
        if "paged_attention" in self.fallbacks:
            return super().paged_attention(shape)
        return CudaAttention(
            shape, self.dtype, self.kv_dtype, self._device.properties, self._reproducible, self._launcher
        )

    def latent_attention(self, shape: LatentShape, expansion: Tensor) -> PagedLatentAttention:
        if "latent_attention" in self.fallbacks:
            return super().latent_attention(shape, expansion)
        options = self._device.properties, self._reproducible, self._launcher, self._torch_products.varlen_attn(shape)
        return CudaLatentAttention(shape, expansion.to(self.device, self.dtype, copy=True), self.kv_dtype, *options)

    def gated_delta(self, shape: DeltaShape, weights: DeltaWeights) -> GatedDelta:
        if "gated_delta" in self.fallbacks:
            return super().gated_delta(shape, weights)
        chunked = chunked_rule() if self._torch_products.chunked_delta(shape) else None
        return CudaGatedDelta(shape, weights, self.device, self._launcher, chunked)

    def _tiled(self, plain: PlainLinear | QuantizedLinear) -> TiledLinear:
        return TiledLinear(plain, self.dtype, self._device.properties, self._reproducible, self._launcher)
