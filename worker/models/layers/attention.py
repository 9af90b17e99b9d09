"""Causal attention with grouped queries, rotary positions and a paged KV cache."""

from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from ...kv_cache.spec import KVCacheSpec
from ..batch import ForwardBatch
from ..loader import Loader
from ..partition import Projection
from .linear import ColumnParallelLinear, RowParallelLinear
from .norm import QKNorm


class Attention:
    """The mixer of the layer numbered `layer`. Each rank has some of the heads, and caches the KV of only those.

    With a `window`, a token attends to only that many positions, its own included.
    """

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        layer: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        window: int | None = None,
    ) -> None:
        config, ops, tp = loader.config, loader.ops, loader.tp
        shape = tp.attention_shape(config.heads, config.kv_heads, config.head_size)
        queries, keys = tp.split(config.heads, config.head_size), tp.split(config.kv_heads, config.head_size)
        qkv = [Projection("q_proj", queries), Projection("k_proj", keys), Projection("v_proj", keys)]
        self._qkv = ColumnParallelLinear(loader, prefix, qkv, qkv_bias)
        self._output = RowParallelLinear(loader, prefix, "o_proj", queries, output_bias)
        self._qk_norm = QKNorm(loader, prefix, shape) if qk_norm else None
        self.kernels = ops.paged_attention(shape)
        self._layer, self._window = layer, window or config.max_positions

        self.kv_cache_spec = KVCacheSpec(BLOCK_SIZE, shape.kv_heads, shape.head_size, ops.kv_dtype.itemsize)
        self.total_kv_heads = config.kv_heads  # of all ranks together

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, hidden_size]. Every row's KV is stored before any row attends."""
        kv, metadata = batch.kv[self._layer], batch.attention[self._layer]
        qkv = self._qkv(x, batch)
        if self._qk_norm:
            self._qk_norm(qkv)
        self.kernels.rotate_and_store(qkv, batch.cos_sin_cache, kv, metadata)
        return self._output(self.kernels.attend(qkv, kv, metadata, self._window), batch)
