"""The operations on a CPU: Numba kernels with fp32 activations, which give a row the same bits in any batch."""

from collections.abc import Callable
from typing import Any

import numba
import numpy.typing as npt
import torch
from torch import Tensor

from ...machine import available_bytes, usable_cores
from .. import AttentionShape, KVTensors
from . import pointwise
from .attention import CpuAttention, empty_kv
from .graph import CpuGraph
from .linear import PackedLinear
from .sample import sample
from .simd import TILE_ROWS
from .storage import Arena, Scratch
from .thread_pool import ThreadPool

_AMPLE_KV_BYTES = 4 << 30


class CpuOps:
    """`Ops` on a CPU. Every call has finished its work when it returns."""

    device = torch.device("cpu")
    dtype = torch.float32
    default_sequences = 64
    default_step_tokens = 512
    default_drafts = TILE_ROWS - 1  # multiplying one tile of rows takes no longer than reading the weights
    lookahead = 0
    graph_sizes = tuple(range(1, 33))  # with no gaps, since padding is not free; each is recorded at its first use

    def __init__(self, weight_dtype: torch.dtype, colocated_workers: int = 1) -> None:
        """The machine's cores and memory are divided evenly among `colocated_workers` processes, this one included."""
        self.weight_dtype = weight_dtype
        self._colocated_workers = colocated_workers
        torch.set_num_threads(1)  # torch's idle threads would spin on the cores that the kernels need
        self.thread_pool = ThreadPool(max(min(usable_cores(), numba.config.NUMBA_NUM_THREADS) // colocated_workers, 1))
        self._arena, self._scratch = Arena(), Scratch()

    def free_bytes(self) -> int:
        return available_bytes() // self._colocated_workers

    def kv_budget_bytes(self, context_bytes: int, profile_run: Callable[[], None], profile_kv_bytes: int) -> int:
        """At most half of what is free, since a CPU's memory has other uses. No profile run is needed."""
        return min(self.free_bytes() // 2, max(context_bytes, _AMPLE_KV_BYTES))

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> PackedLinear:
        return PackedLinear(self.thread_pool, self._arena, weight, bias, self.weight_dtype)

    def int8_linear(self, weight: Tensor, bias: Tensor | None = None) -> PackedLinear:
        return PackedLinear(self.thread_pool, self._arena, weight, bias, torch.int8)

    def empty_kv(self, layers: int, blocks: int, kv_heads: int, head_size: int) -> KVTensors:
        return empty_kv(layers, blocks, kv_heads, head_size)

    def paged_attention(self, shape: AttentionShape) -> CpuAttention:
        return CpuAttention(self.thread_pool, shape)

    def fused_add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty(x.shape)
        self.thread_pool.run(
            pointwise.fused_add_rms_norm, x.numpy(), residual.numpy(), weight.numpy(), eps, out.numpy()
        )
        return out

    def qk_norm(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        self.thread_pool.run(
            pointwise.qk_norm, qkv.numpy().reshape(qkv.shape[0], -1, weight.shape[1]), weight.numpy(), eps
        )

    def silu_and_mul(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], x.shape[1] // 2)
        self.thread_pool.run(pointwise.silu_and_mul, x.numpy(), out.numpy())
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = torch.empty(logits.shape[0], dtype=torch.int32)
        self.thread_pool.run(sample, logits.numpy(), settings.numpy(), tokens.numpy())
        return tokens

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: tensor

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return CpuGraph(self.thread_pool, self._scratch, function)
