"""Latent attention in plain torch, as attention over one shared head whose keys and values are the cache's entries."""

import torch
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from .. import AttentionMetadata, AttentionShape, LayerKV
from ..latent import LATENT_NORM_EPS, LatentShape
from .attention import PlainAttention, Unplanned, rotate, to_cached
from .pointwise import rms_norm, widened


class PlainLatentAttention(Unplanned):
    """`PagedLatentAttention` that computes in float32 or wider, and waits for the device as `PlainAttention` does."""

    def __init__(self, shape: LatentShape, expansion: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        self._shape = shape
        self._to_keys, self._to_values = shape.split_expansion(expansion.to(device, dtype, copy=True))
        self._attention = PlainAttention(AttentionShape(shape.heads, 1, shape.cached_size))

    def rotate_and_store(
        self,
        queries: Tensor,
        compressed: Tensor,
        norm_weight: Tensor,
        cos_sin_cache: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        shape, positions = self._shape, metadata.positions
        turning = queries.view(len(queries), shape.heads, -1)[:, :, shape.plain_size :]
        turning.copy_(self._rotate(turning, cos_sin_cache[positions]))
        latents, keys = widened(compressed).tensor_split([shape.latent_size], dim=1)
        keys = self._rotate(keys[:, None], cos_sin_cache[positions])[:, 0]
        entries = torch.cat([rms_norm(latents, norm_weight, LATENT_NORM_EPS), keys], dim=1)
        cache[cache_places(metadata)] = to_cached(entries, cache)

    def attend(self, queries: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float) -> Tensor:
        shape, rows = self._shape, len(queries)
        plain, turned = widened(queries).view(rows, shape.heads, -1).tensor_split([shape.plain_size], dim=2)
        absorbed = torch.cat([torch.einsum("rhp,hpl->rhl", plain, widened(self._to_keys)), turned], dim=2)
        entries, whole_context = cache[:, None], metadata.block_tables.shape[1] * BLOCK_SIZE
        mixed = self._attention.attend(absorbed.flatten(1), LayerKV(entries, entries), metadata, whole_context, scale)
        latents = mixed.view(rows, shape.heads, -1)[:, :, : shape.latent_size]
        return torch.einsum("rhl,hvl->rhv", latents, widened(self._to_values)).flatten(1).to(queries.dtype)

    def _rotate(self, heads: Tensor, cos_sin: Tensor) -> Tensor:
        """heads: [rows, any, rotary_size]. Each number keeps its place."""
        if not self._shape.interleaved:
            return rotate(heads, cos_sin)
        halves = rotate(torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=2), cos_sin).chunk(2, dim=2)
        return torch.stack(halves, dim=3).flatten(2)


def cache_places(metadata: AttentionMetadata) -> tuple[Tensor, Tensor]:
    """Each row's block, and its place in that block."""
    positions = metadata.positions
    return metadata.block_tables[metadata.req_indices, positions // BLOCK_SIZE], positions % BLOCK_SIZE
