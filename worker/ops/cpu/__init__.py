"""The operations on a CPU: Numba kernels with fp32 activations, which give a row the same bits in any batch."""

from collections.abc import Callable

import numba
import torch
from torch import Tensor

from ...machine import usable_cores
from .. import AttentionShape, KVTensors
from ..experts import Activation, ExpertWeights, Routing
from ..gated_delta import DeltaShape, DeltaWeights
from ..latent import LatentShape
from ..lazy_matrix import LazyMatrix
from ..lora import LoraShape
from ..plain import pointwise as plain
from ..quantization import QuantizedWeight
from . import pointwise
from .attention import CpuAttention, empty_kv
from .device import CpuDevice
from .experts import CpuExperts
from .gated_delta import CpuGatedDelta
from .graph import CpuGraph
from .latent import CpuLatentAttention
from .linear import PackedLinear
from .lora import NUMBER_BYTES, CpuLora, encode_factors
from .router import CpuRouter
from .sample import sample
from .simd import TILE_ROWS
from .storage import Arena, Scratch
from .thread_pool import ThreadPool


class CpuOps(CpuDevice):
    """`Ops` on a CPU, with its own kernels."""

    dtype = kv_dtype = torch.float32
    default_drafts = TILE_ROWS - 1  # multiplying one tile of rows takes no longer than reading the weights
    graph_sizes = tuple(range(1, 97))  # with no gaps, since padding is not free; each is recorded at its first use
    numerics = "cpu float32"

    log_softmax = staticmethod(plain.log_softmax)
    encode_lora_factors = staticmethod(encode_factors)

    def __init__(self, weight_dtype: torch.dtype, colocated_workers: int = 1, share_bytes: int | None = None) -> None:
        super().__init__(colocated_workers, share_bytes)
        self.weight_dtype = weight_dtype
        torch.set_num_threads(1)  # torch's idle threads would spin on the cores that the kernels need
        self.thread_pool = ThreadPool(max(min(usable_cores(), numba.config.NUMBA_NUM_THREADS) // colocated_workers, 1))
        self._arena, self._scratch = Arena(), Scratch()

    def linear(self, weight: Tensor | LazyMatrix, bias: Tensor | None = None) -> PackedLinear:
        return PackedLinear(self.thread_pool, self._arena, weight, bias, self.weight_dtype)

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None = None) -> PackedLinear:
        return PackedLinear(self.thread_pool, self._arena, weight, bias, self.weight_dtype)

    def lora(self, shape: LoraShape) -> CpuLora:
        return CpuLora(self.thread_pool, shape)

    def empty_lora_factors(self, slots: int, numbers: int) -> Tensor:
        return self._arena.take((slots, NUMBER_BYTES * numbers), torch.uint8)

    def router(self, weight: Tensor, bias: Tensor | None, routing: Routing) -> CpuRouter:
        return CpuRouter(self.thread_pool, self._arena, weight, bias, routing)

    def experts(self, held: range, read: Callable[[int], ExpertWeights], activation: Activation) -> CpuExperts:
        return CpuExperts(self.thread_pool, self._arena, self._scratch, held, read, activation, self.weight_dtype)

    def empty_kv(self, layers: int, blocks: int, kv_heads: int, head_size: int) -> KVTensors:
        return empty_kv(layers, blocks, kv_heads, head_size)

    def paged_attention(self, shape: AttentionShape) -> CpuAttention:
        return CpuAttention(self.thread_pool, shape)

    def latent_attention(self, shape: LatentShape, expansion: Tensor) -> CpuLatentAttention:
        return CpuLatentAttention(self.thread_pool, self._arena, shape, expansion)

    def gated_delta(self, shape: DeltaShape, weights: DeltaWeights) -> CpuGatedDelta:
        return CpuGatedDelta(self.thread_pool, shape, weights)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> None:
        self.thread_pool.run(pointwise.sigmoid_gate, x.numpy(), gates.numpy())

    def fused_add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty(x.shape)
        self.thread_pool.run(
            pointwise.fused_add_rms_norm, x.numpy(), residual.numpy(), weight.numpy(), eps, out.numpy()
        )
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty(x.shape)
        self.thread_pool.run(pointwise.rms_norm, x.numpy(), weight.numpy(), eps, out.numpy())
        return out

    def qk_norm(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        self.thread_pool.run(
            pointwise.qk_norm, qkv.numpy().reshape(qkv.shape[0], -1, weight.shape[1]), weight.numpy(), eps
        )

    def act_and_mul(self, x: Tensor, activation: Activation) -> Tensor:
        out = torch.empty(x.shape[0], x.shape[1] // 2)
        self.thread_pool.run(pointwise.act_and_mul, x.numpy(), pointwise.ACTIVATIONS[activation], out.numpy())
        return out

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self.thread_pool.run(pointwise.soft_cap, x.numpy(), float(cap))

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = torch.empty(logits.shape[0], dtype=torch.int32)
        self.thread_pool.run(sample, logits.numpy(), settings.numpy(), tokens.numpy())
        return tokens

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return CpuGraph(self.thread_pool, self._scratch, function)
