"""A random layer of latent attention, and random inputs for it, at a model's shapes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from ...ops import AttentionMetadata, Ops, PagedLatentAttention
from ...ops.arrays import Ints, count_up_to
from ...ops.latent import LatentShape
from ...ops.plain.attention import FP8, to_cached


def random_latent_attention(ops: Ops, shape: LatentShape) -> PagedLatentAttention:
    """Each `Ops` of one device gives the same layer for the same shape."""
    torch.manual_seed(0)
    expansion = torch.randn(shape.heads * (shape.plain_size + shape.value_size), shape.latent_size, device=ops.device)
    return ops.latent_attention(shape, expansion.mul_(shape.latent_size**-0.5))


class LatentStep(NamedTuple):
    """One layer's inputs in a step. Its blocks are shuffled, and hold NaN past a sequence's end."""

    queries: Tensor
    cache: Tensor
    counts: Ints
    positions: Ints
    req_indices: Ints
    block_tables: Tensor
    scale: float

    @classmethod
    def random(cls, ops: Ops, shape: LatentShape, chunks: list[tuple[int, int]]) -> "LatentStep":
        """`chunks` has each sequence's number of rows, and its length with them."""
        counts, ends = np.array(chunks, np.int32).T
        width = -(-int(ends.max()) // BLOCK_SIZE)
        tables = torch.randperm(len(chunks) * width, device=ops.device).view(len(chunks), width)
        entries = torch.randn(tables.numel(), BLOCK_SIZE, shape.cached_size, dtype=ops.dtype, device=ops.device)
        unwritten = torch.arange(width * BLOCK_SIZE, device=ops.device) >= ops.upload(ends.copy())[:, None]
        cache = torch.empty_like(entries, dtype=torch.uint8 if ops.kv_dtype == FP8 else ops.kv_dtype)
        cache[tables.flatten()] = to_cached(entries.masked_fill_(unwritten.view(-1, BLOCK_SIZE, 1), torch.nan), cache)
        queries = torch.randn(int(counts.sum()), shape.heads * shape.query_size, dtype=ops.dtype, device=ops.device)
        places = count_up_to(ends, counts), np.arange(len(chunks), dtype=np.int32).repeat(counts), tables.int()
        return cls(queries, cache, counts, *places, shape.query_size**-0.5)

    def one_row(self, row: int) -> "LatentStep":
        """The step in which only that row decodes."""
        rows = slice(row, row + 1)
        places = self.positions[rows], self.req_indices[rows], self.block_tables
        return LatentStep(self.queries[rows].clone(), self.cache, np.ones(1, np.int32), *places, self.scale)

    def metadata(self, ops: Ops, attention: PagedLatentAttention) -> AttentionMetadata:
        plan = ops.upload(attention.plan(self.counts, self.positions))
        return AttentionMetadata(ops.upload(self.positions), ops.upload(self.req_indices), self.block_tables, plan)

    def attend(self, ops: Ops, attention: PagedLatentAttention) -> Tensor:
        return attention.attend(self.queries, self.cache, self.metadata(ops, attention), self.scale)
