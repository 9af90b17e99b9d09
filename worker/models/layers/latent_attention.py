"""Multi-head latent attention, which caches one compressed vector for each token in place of its keys and values."""

from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from ....protocol.errors import SetupError
from ...kv_cache.spec import LatentSpec
from ...ops.latent import LATENT_NORM_EPS, LatentShape
from ..batch import ForwardBatch
from ..loader import Loader
from ..partition import Projection
from .linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from .norm import RMSNorm


class LatentAttention:
    """The mixer of the layer numbered `layer`. Each rank has some of the heads, and caches the same latents."""

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        layer: int,
        shape: LatentShape,  # with the heads of all ranks
        *,
        query_rank: int | None,  # the queries too are made from a compressed vector, of this size
        bias: bool,  # in the projections that compress, and in the output
        scale: float,  # of the scores
    ) -> None:
        config, ops, tp = loader.config, loader.ops, loader.tp
        if (turned := 2 * len(config.rotary.inv_freq)) != shape.rotary_size:
            raise SetupError(
                f"config.json is malformed: its qk_rope_head_dim is {shape.rotary_size}, and its rotary embedding "
                f"turns {turned} numbers."
            )
        own_shape = shape._replace(heads=tp.attention_shape(shape.heads, 1, shape.cached_size).heads)
        self._layer, self._scale = layer, scale
        self._query_compression: tuple[ReplicatedLinear, RMSNorm] | None = None
        if query_rank is not None:
            self._query_compression = (
                ReplicatedLinear(loader, prefix, "q_a_proj", query_rank, config.hidden_size, bias),
                RMSNorm(loader, f"{prefix}q_a_layernorm.", size=query_rank, eps=LATENT_NORM_EPS),
            )
        queries = Projection("q_proj" if query_rank is None else "q_b_proj", tp.split(shape.heads, shape.query_size))
        self._queries = ColumnParallelLinear(loader, prefix, [queries], bias=False, inputs=query_rank)
        self._compress = ReplicatedLinear(
            loader, prefix, "kv_a_proj_with_mqa", shape.cached_size, config.hidden_size, bias
        )
        self._norm_weight = loader.vector(f"{prefix}kv_a_layernorm.weight", shape.latent_size)
        # kv_b_proj is held unpacked, since queries are multiplied by its transpose, which no packed format allows.
        held = tp.split(shape.heads, shape.plain_size + shape.value_size)
        self.kernels = ops.latent_attention(own_shape, loader.unpacked(f"{prefix}kv_b_proj", held, shape.latent_size))
        self._output = RowParallelLinear(loader, prefix, "o_proj", tp.split(shape.heads, shape.value_size), bias)
        self.rotary = config.rotary
        self.kv_cache_spec = LatentSpec(BLOCK_SIZE, shape.cached_size, ops.kv_dtype.itemsize)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, hidden_size]. Every row's latent is stored before any row attends."""
        cache, metadata = batch.kv[self._layer].keys, batch.attention[self._layer]
        compressed = self._compress(x, batch)
        if self._query_compression:
            compress, norm = self._query_compression
            x = norm(compress(x, batch))
        queries, cos_sin_cache = self._queries(x, batch), batch.cos_sin_caches[self._layer]
        self.kernels.rotate_and_store(queries, compressed, self._norm_weight, cos_sin_cache, cache, metadata)
        return self._output(self.kernels.attend(queries, cache, metadata, self._scale), batch)
