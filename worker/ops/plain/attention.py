"""Paged attention in plain torch. It gathers each sequence's KV out of its blocks, a span of keys at a time."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from .. import AttentionMetadata, AttentionShape, KVTensors, LayerKV
from ..arrays import Ints
from .pointwise import widened

FP8 = torch.float8_e4m3fn
"""The type of `--kv-cache-dtype fp8`. A cache holds it as bytes, which every device can index and copy."""

# These bound the memory that a step takes, whatever its contexts.
_MAX_SEQUENCES, _MAX_ROWS, _MAX_KEYS = 16, 512, 1024


def empty_kv(
    layers: int, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> KVTensors:
    """A layer's keys and values are each [blocks, kv_heads, BLOCK_SIZE, head_size]."""
    size = 2, layers, blocks, kv_heads, BLOCK_SIZE, head_size
    keys, values = torch.empty(size, dtype=torch.uint8 if dtype == FP8 else dtype, device=device)
    return KVTensors(keys, values, list(map(LayerKV, keys, values)))


def to_cached(x: Tensor, cache: Tensor) -> Tensor:
    """Rounds keys or values to what `cache` holds. FP8 has no scale, and saturates."""
    if cache.dtype != torch.uint8:
        return x.to(cache.dtype)
    return x.clamp(-torch.finfo(FP8).max, torch.finfo(FP8).max).to(FP8).view(torch.uint8)


def from_cached(cached: Tensor) -> Tensor:
    """Cached keys or values in the type to compute in."""
    return cached.view(FP8).float() if cached.dtype == torch.uint8 else widened(cached)


def rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """Applies the rotary embedding. heads: [rows, heads, head_size]. cos_sin: [rows, 2, rotary_size / 2]."""
    pairs, (cosines, sines) = cos_sin.shape[-1], cos_sin[:, :, None].unbind(1)
    xs, ys, rest = widened(heads).tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([xs * cosines - ys * sines, ys * cosines + xs * sines, rest], dim=-1)


class Unplanned:
    """The `AttentionPlanner` of kernels that need no plan, since they work from the rows' positions alone."""

    def plan(self, counts: Ints, positions: Ints) -> Ints:
        return np.zeros(0, np.int32)

    def max_plan_size(self, rows: int) -> int:
        return 0


class PlainAttention(Unplanned):
    """`PagedAttention` over tensors from `empty_kv`. It waits for the device in every layer, to see the positions."""

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape

    def rotate_and_store(self, qkv: Tensor, cos_sin_cache: Tensor, kv: LayerKV, metadata: AttentionMetadata) -> None:
        (queries, keys, values), positions = self._split(qkv), metadata.positions
        queries.copy_(rotate(queries, cos_sin := cos_sin_cache[metadata.rotary_entries()]))
        if not keys.shape[1]:
            return
        blocks, places = metadata.block_tables[metadata.req_indices, positions // BLOCK_SIZE], positions % BLOCK_SIZE
        kv.keys[blocks, :, places] = to_cached(rotate(keys, cos_sin), kv.keys)
        kv.values[blocks, :, places] = to_cached(values, kv.values)

    def attend(
        self,
        qkv: Tensor,
        kv: LayerKV,
        metadata: AttentionMetadata,
        window: int,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        queries = widened(self._split(qkv)[0]) * (scale or self._shape.head_size**-0.5)
        places = torch.stack([metadata.positions, metadata.attended_ends()])
        positions, last_keys = places.tolist()
        out = qkv.new_empty(queries.shape)
        for rows, sequences in _batches(metadata.req_indices.tolist()):
            tables = metadata.block_tables[metadata.req_indices[rows].view(sequences, -1)[:, 0]]
            keys = range(max(min(positions[rows]) + 1 - window, 0), max(last_keys[rows]) + 1)
            batch = torch.unflatten(queries[rows], 0, (sequences, -1)), places[:, rows].view(2, sequences, -1, 1)
            out[rows] = self._attend(*batch, kv, tables, keys, window, sinks).flatten(0, 1)
        return out.flatten(1)

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views of the queries, the keys and the values, each [rows, heads, head_size]."""
        heads, kv_heads, size = self._shape
        return qkv.view(qkv.shape[0], -1, size).tensor_split([heads, heads + kv_heads], dim=1)

    def _attend(
        self,
        queries: Tensor,
        places: Tensor,
        kv: LayerKV,
        tables: Tensor,
        keys: range,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        """queries: [sequences, rows, heads, head_size]. tables: [sequences, blocks].

        places: [2, sequences, rows, 1], of each row's position and then its last key.
        """
        queries = torch.unflatten(queries, 2, (self._shape.kv_heads, -1))
        mixed = torch.zeros_like(queries)
        log_total = torch.full_like(queries[..., :1], -1e30)  # of the softmax so far; finite, so that it makes no NaN
        if sinks is not None:
            log_total.copy_(sinks.view(self._shape.kv_heads, -1, 1))
        for span in torch.arange(keys.start, keys.stop, device=queries.device).split(_MAX_KEYS):  # type: ignore[no-untyped-call]
            seen = (span > places[0] - window) & (span <= places[1])
            blocks, unused = tables[:, span // BLOCK_SIZE], ~seen.any(1)[:, :, None, None]  # which may hold NaN
            span_keys, span_values = (
                from_cached(each[blocks, :, span % BLOCK_SIZE]).masked_fill(unused, 0).to(queries.dtype) for each in kv
            )
            scores = torch.einsum("srhgd,skhd->srhgk", queries, span_keys)
            scores.masked_fill_(~seen[:, :, None, None], -torch.inf)
            before, log_total = log_total, torch.logaddexp(log_total, scores.logsumexp(-1, keepdim=True))
            weights = (scores - log_total).exp()
            mixed = mixed * (before - log_total).exp() + torch.einsum("srhgk,skhd->srhgd", weights, span_values)
        return mixed.flatten(2, 3)


def _batches(req_indices: list[int]) -> list[tuple[slice, int]]:
    """Cuts the rows into runs of sequences that have equally many rows. Returns each, with how many it has."""
    totals = [len(list(rows)) for _, rows in groupby(req_indices)]
    counts = [min(total - first, _MAX_ROWS) for total in totals for first in range(0, total, _MAX_ROWS)]
    batches, end = [], 0
    for count, alike in groupby(counts):
        total, most = len(list(alike)), min(_MAX_ROWS // count, _MAX_SEQUENCES)
        for first in range(0, total, most):
            sequences = min(total - first, most)
            batches.append((slice(end, end := end + sequences * count), sequences))
    return batches
