"""Attention among all the patches of an image, taken a slice of rows at a time."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from ...ops import AttentionMetadata, AttentionShape, Ops
from ...ops.plain.attention import rotate


class PatchAttention(Protocol):
    """Holds one layer's keys and values at a time. Every row is stored before any attends.

    It is made with `cos_sin`: [patches, 2, pairs], the rotary embedding of each patch. There may be no pairs.
    """

    def store(self, qkv: Tensor, rows: slice) -> Tensor:
        """Keeps these rows' keys and values, and returns their queries. qkv: [rows, 3 * heads * head_size]"""

    def attend(self, queries: Tensor, rows: slice) -> Tensor:
        """-> [rows, heads * head_size]"""


class TorchPatchAttention:
    """`PatchAttention` on torch's fused kernels. Their bits depend on the shapes, which follow from the image alone."""

    def __init__(self, ops: Ops, shape: AttentionShape, cos_sin: Tensor) -> None:
        self._shape, self._cos_sin = shape, cos_sin
        size = 2, 1, shape.heads, len(cos_sin), shape.head_size
        self._keys, self._values = torch.empty(size, dtype=ops.dtype, device=ops.device)

    def store(self, qkv: Tensor, rows: slice) -> Tensor:
        queries, keys, values = qkv.view(len(qkv), 3, self._shape.heads, -1).unbind(1)
        if self._cos_sin.shape[2]:
            queries, keys = (rotate(each, self._cos_sin[rows]).to(qkv.dtype) for each in (queries, keys))
        self._keys[0, :, rows], self._values[0, :, rows] = keys.transpose(0, 1), values.transpose(0, 1)
        return queries.transpose(0, 1).contiguous()

    def attend(self, queries: Tensor, rows: slice) -> Tensor:
        return F.scaled_dot_product_attention(queries[None], self._keys, self._values)[0].transpose(0, 1).flatten(1)


class PagedPatchAttention:
    """`PatchAttention` on the CPU's paged attention, which gives the same bits with any number of cores."""

    def __init__(self, ops: Ops, shape: AttentionShape, cos_sin: Tensor) -> None:
        self._kernels, self._cos_sin, self._width = ops.paged_attention(shape), cos_sin, shape.heads * shape.head_size
        blocks = -(-len(cos_sin) // BLOCK_SIZE)
        [self._kv] = ops.empty_kv(1, blocks, shape.heads, shape.head_size).layers
        self._table = torch.arange(blocks, dtype=torch.int32)[None]

    def store(self, qkv: Tensor, rows: slice) -> Tensor:
        self._kernels.rotate_and_store(qkv, self._cos_sin, self._kv, self._metadata(rows))
        return qkv[:, : self._width].contiguous()

    def attend(self, queries: Tensor, rows: slice) -> Tensor:
        return self._kernels.attend(queries, self._kv, self._metadata(rows), window=len(self._cos_sin))

    def _metadata(self, rows: slice) -> AttentionMetadata:
        positions = torch.arange(rows.start, rows.stop, dtype=torch.int32)
        last_keys = torch.full_like(positions, len(self._cos_sin) - 1)
        return AttentionMetadata(positions, torch.zeros_like(positions), self._table, positions[:0], last_keys)
