"""The operations on a CPU: Numba kernels with fp32 activations, which give a row the same bits in any batch."""

from collections.abc import Callable
from typing import Any

import numba
import numpy.typing as npt
import torch
from torch import Tensor

from ...machine import available_bytes, usable_cores
from .. import AttentionShape
from . import pointwise
from .attention import CpuAttention
from .graph import CpuGraph
from .linear import PackedMatrix
from .sample import sample
from .simd import TILE_ROWS
from .storage import Arena, Scratch
from .thread_pool import ThreadPool

_AMPLE_KV_BYTES = 4 << 30


class CpuOps:
    device = torch.device("cpu")
    dtype = torch.float32
    default_sequences = 64
    default_step_tokens = 512
    default_drafts = TILE_ROWS - 1  # one tile's arithmetic hides behind reading the weights
    lookahead = 0
    graph_sizes = tuple(range(1, 33))  # with no gaps, since padding is not free; each is recorded at its first use

    def __init__(self, weight_dtype: torch.dtype, neighbours: int = 1) -> None:
        """Takes an even share of the machine's cores. Matrices are quantised if `weight_dtype` is int8."""
        self.weight_dtype = weight_dtype
        self._neighbours = neighbours
        torch.set_num_threads(1)  # its idle threads would spin on the cores that the kernels need
        self.team = ThreadPool(max(min(usable_cores(), numba.config.NUMBA_NUM_THREADS) // neighbours, 1))
        self._arena, self._scratch = Arena(), Scratch()

    def free_bytes(self) -> int:
        return available_bytes() // self._neighbours

    def kv_budget_bytes(self, context_bytes: int, rehearse: Callable[[], None]) -> int:
        """Unlike a GPU, the machine has other uses for its memory."""
        return min(self.free_bytes() // 2, max(context_bytes, _AMPLE_KV_BYTES))

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> PackedMatrix:
        return PackedMatrix(self.team, self._arena, weight, bias, self.weight_dtype)

    def paged_attention(self, shape: AttentionShape, blocks: int) -> CpuAttention:
        return CpuAttention(self.team, shape, blocks)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty(x.shape)
        self.team.run(pointwise.add_norm, x.numpy(), residual.numpy(), weight.numpy(), eps, out.numpy())
        return out

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        self.team.run(pointwise.norm_heads, qkv.numpy().reshape(qkv.shape[0], -1, weight.shape[1]), weight.numpy(), eps)

    def gate(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], x.shape[1] // 2)
        self.team.run(pointwise.gate, x.numpy(), out.numpy())
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = torch.empty(logits.shape[0], dtype=torch.int32)
        self.team.run(sample, logits.numpy(), settings.numpy(), tokens.numpy())
        return tokens

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: tensor

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return CpuGraph(self.team, self._scratch, function)
