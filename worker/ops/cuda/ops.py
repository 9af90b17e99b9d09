"""Puts the kernels in place of the plain operations, except for any that has failed the self-check."""

import functools
import hashlib
from collections.abc import Collection
from pathlib import Path

import torch
import triton
from torch import Tensor

from .. import AttentionShape, Linear, PagedAttention
from ..plain.linear import Int8Linear, PlainLinear
from . import pointwise
from .attention import CudaAttention
from .device import Device
from .linear import TiledLinear
from .plain_ops import PlainCudaOps
from .sample import sample
from .tiling import Launcher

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
        """`fallbacks` has names of this class's methods, and perhaps "graphs". Those stay as in plain torch."""
        super().__init__(device, dtype, memory_fraction, kv_dtype)
        self.fallbacks, self._reproducible = tuple(sorted(fallbacks)), reproducible
        self._launcher = launcher or Launcher()
        self.graph_sizes = () if {"graphs", "paged_attention"} & {*fallbacks} else GRAPH_SIZES
        kernels = {
            "fused_add_rms_norm": pointwise.fused_add_rms_norm,
            "rms_norm": pointwise.rms_norm,
            "qk_norm": pointwise.qk_norm,
            "act_and_mul": pointwise.act_and_mul,
            "soft_cap": pointwise.soft_cap,
            "silu_and_mul": pointwise.silu_and_mul,
            "sample": sample,
        }
        if reproducible:
            self.numerics += f" {device.properties.name} {device.properties.capability} {kernels_version()}"
            # Logits come in float32 if another row needs the host, and the order of a kernel's sums follows their type.
            kernels["sample"] = lambda logits, settings: sample(logits.float(), settings)
            kernels["log_softmax"] = pointwise.log_softmax
        vars(self).update({name: kernel for name, kernel in kernels.items() if name not in fallbacks})

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        plain = PlainLinear(weight, bias, self.device, self.dtype)
        return self._tiled(plain) if self._reproducible else plain

    def int8_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        plain = Int8Linear(weight, bias, self.device, self.dtype)
        return plain if "int8_linear" in self.fallbacks else self._tiled(plain)

    def paged_attention(self, shape: AttentionShape) -> PagedAttention:
        if "paged_attention" in self.fallbacks:
            return super().paged_attention(shape)
        return CudaAttention(
            shape, self.dtype, self.kv_dtype, self._device.properties, self._reproducible, self._launcher
        )

    def _tiled(self, plain: PlainLinear | Int8Linear) -> TiledLinear:
        return TiledLinear(plain, self.dtype, self._device.properties, self._launcher)
