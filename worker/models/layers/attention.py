"""Causal attention with grouped queries, rotary positions and a paged KV cache."""

from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from ...kv_cache.spec import KVCacheSpec
from ..batch import ForwardBatch
from ..loader import Loader
from ..partition import Projection
from ..tensor_parallel import Split
from .linear import ColumnParallelLinear, RowParallelLinear, projections
from .norm import QKNorm


class Attention:
    """The mixer of the layer numbered `layer`. Each rank has some of the heads, and caches the KV of only those."""

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        layer: int,
        *,
        names: tuple[str, str, str] | str = ("q_proj", "k_proj", "v_proj"),  # or that of one tensor with all three
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        norm_offset: float = 0,  # is added to the weights of `qk_norm`
        v_norm: bool = False,  # `qk_norm` covers the values too, with no weight
        window: int | None = None,  # a token attends to only this many positions, its own included
        scale: float | None = None,  # of the scores, in place of 1 / sqrt(head_size)
        sinks: bool = False,  # each head has a learned logit, which takes a share of the softmax and has no value
        output_gate: bool = False,  # each head's query is followed by gates, whose sigmoids multiply its result
        kv_layer: int | None = None,  # an earlier layer whose KV this one reads, having only queries of its own
    ) -> None:
        config, ops, tp = loader.config.of_layer(layer), loader.ops, loader.tp
        shape = tp.attention_shape(config.heads, config.kv_heads, config.head_size)
        queries, keys = tp.split(config.heads, config.head_size), tp.split(config.kv_heads, config.head_size)
        qkv, has_kv = projections(names, [queries, keys, keys]), kv_layer is None
        self._ops, self._gates = ops, None
        if output_gate:
            own_queries, gates = _queries_and_gates(qkv[0], config.head_size)
            qkv, self._gates = own_queries + qkv[1:], ColumnParallelLinear(loader, prefix, gates, qkv_bias)
        self._qkv = ColumnParallelLinear(loader, prefix, qkv if has_kv else qkv[:1], qkv_bias)
        self._output = RowParallelLinear(loader, prefix, "o_proj", queries, output_bias)
        projected = shape if has_kv else shape._replace(kv_heads=0)
        self._qk_norm = QKNorm(loader, prefix, projected, norm_offset, v_norm) if qk_norm else None
        self._sinks = None
        if sinks:
            self._sinks = loader.vector(f"{prefix}sinks", config.heads)[tp.split(config.heads).held].float().clone()
        self.kernels, self.rotary = ops.paged_attention(shape), config.rotary
        self._kv_layer = layer if kv_layer is None else kv_layer
        self._window, self._scale = window or loader.config.max_positions, scale

        spec = KVCacheSpec(BLOCK_SIZE, shape.kv_heads, shape.head_size, ops.kv_dtype.itemsize, window or None)
        self.kv_cache_spec = spec if has_kv else None
        self.total_kv_heads = config.kv_heads  # of all ranks together

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, hidden_size]. Every row's KV is stored before any row attends."""
        kv, metadata = batch.kv[self._kv_layer], batch.attention[self._kv_layer]
        qkv = self._qkv(x, batch)
        if self._qk_norm:
            self._qk_norm(qkv)
        self.kernels.rotate_and_store(qkv, batch.cos_sin_caches[self._kv_layer], kv, metadata)
        mixed = self.kernels.attend(qkv, kv, metadata, self._window, self._scale, self._sinks)
        if self._gates:
            self._ops.sigmoid_gate(mixed, self._gates(x, batch))
        return self._output(mixed, batch)


def _queries_and_gates(queries: Projection, head_size: int) -> tuple[list[Projection], list[Projection]]:
    """This rank's parts of a matrix that is twice as tall as `queries` says, with a head's gates under its query."""
    name, (size, held) = queries
    firsts = range(2 * held.start, 2 * held.stop, head_size)
    parts = [Projection(name, Split(2 * size, slice(first, first + head_size))) for first in firsts]
    return parts[0::2], parts[1::2]
