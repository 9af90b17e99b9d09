"""Paged attention. One kernel serves decode and prefill, at two sizes of tile, and another merges split contexts.

A grid depends on the number of rows and never on their positions, so a graph can replay it as the contexts grow.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from .. import AttentionMetadata, AttentionShape, LayerKV
from .device import DeviceProperties
from .rotary import rotate_and_store
from .tiling import LEAST_DOT, MAX_SPLITS, heads_together, padded, splits_for, tilings


class CudaAttention:
    """`PagedAttention` on a GPU. A layer's keys and values are each [blocks, kv_heads, BLOCK_SIZE, head_size]."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, properties: DeviceProperties) -> None:
        self._shape, self._properties = shape, properties
        self._together, self._lanes = heads_together(shape), max(padded(shape.head_size), LEAST_DOT)
        self._decode_tiling, self._prefill_tiling = tilings(shape.head_size, dtype, properties)
        self.tile_tokens = self._prefill_tiling.rows // self._together

    def rotate_and_store(self, qkv: Tensor, cos_sin_cache: Tensor, kv: LayerKV, metadata: AttentionMetadata) -> None:
        rotate_and_store(self._shape, qkv, cos_sin_cache, kv, metadata)

    def attend(self, qkv: Tensor, kv: LayerKV, metadata: AttentionMetadata, window: int) -> Tensor:
        """Makes all three launches. An empty grid runs nothing, but compiles its kernel, so no later step has to."""
        heads, kv_heads, size = self._shape
        num_decodes, groups = metadata.num_decodes, heads // self._together
        splits = splits_for(num_decodes * groups, self._properties)
        out = qkv.new_empty(qkv.shape[0], heads * size)
        parts = qkv.new_empty(num_decodes, heads, splits, size, dtype=torch.float32)
        log_totals = qkv.new_empty(num_decodes, heads, splits, dtype=torch.float32)
        for tiling, first_tile, grid in (
            (self._decode_tiling, 0, (num_decodes, groups, splits)),
            (self._prefill_tiling, num_decodes, (metadata.tiles.shape[0] - 1 - num_decodes, groups, 1)),
        ):
            _attend[grid](
                *(qkv, *kv, out, parts, log_totals),
                *(metadata.positions, metadata.req_indices, metadata.tiles),
                *(metadata.block_tables, metadata.block_tables.stride(0), first_tile, window),
                *(heads, kv_heads, size, math.log2(math.e) / math.sqrt(size), BLOCK_SIZE),
                *(self._together, tiling.rows, tiling.keys, self._lanes),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
        _merge_splits[(num_decodes * heads if splits > 1 else 0,)](
            parts, log_totals, out, splits, size, MAX_SPLITS, self._lanes
        )
        return out


# Triton would compile anew whenever one of these became 1 or a multiple of 16, or ceased to be.
@triton.jit(
    do_not_specialize=["positions", "req_indices", "tiles", "block_tables", "table_width", "first_tile", "window"]
)
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    first_tile: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,  # includes log2(e), so that the softmax can use exp2
    BLOCK: tl.constexpr,
    TOGETHER: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program computes attention for one tile's tokens and TOGETHER heads of one KV head, over one context split.

    qkv: [rows, HEADS + 2 * KV_HEADS, SIZE]. keys, values: [blocks, KV_HEADS, BLOCK, SIZE]. positions, req_indices,
    tiles, block_tables: see `AttentionMetadata`. With one split the result goes to out: [rows, HEADS, SIZE]. With more
    it goes to parts: [rows, HEADS, splits, SIZE], and the log2 of each softmax's denominator to log_totals: [rows,
    HEADS, splits].
    """
    tile, first_head = tiles + first_tile + tl.program_id(0), tl.program_id(1) * TOGETHER
    split, splits = tl.program_id(2), tl.num_programs(2)
    first_row = tl.load(tile)
    tokens, first_position = tl.load(tile + 1) - first_row, tl.load(positions + first_row)
    table = block_tables + tl.load(req_indices + first_row).to(tl.int64) * table_width
    kv_head = first_head // (HEADS // KV_HEADS)

    token, head = tl.arange(0, ROWS) // TOGETHER, first_head + tl.arange(0, ROWS) % TOGETHER
    row, position = (first_row + token).to(tl.int64), first_position + token
    lane = tl.arange(0, LANES)[None, :]
    inside = (token < tokens)[:, None] & (lane < SIZE)
    queries = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + lane, inside, other=0)

    oldest, end = tl.maximum(first_position + 1 - window, 0) // KEYS * KEYS, first_position + tokens
    share = (end - oldest + splits * KEYS - 1) // (splits * KEYS) * KEYS
    begin = oldest + split * share

    # The running softmax. A row that sees no key keeps these values, which make no NaN and weigh nothing.
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.full([ROWS], 1, tl.float32)
    mixed = tl.full([ROWS, LANES], 0, tl.float32)
    for start in range(begin, tl.minimum(begin + share, end), KEYS):
        key = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        block = tl.load(table + key // BLOCK, key < end, other=0).to(tl.int64)
        at = ((block * KV_HEADS + kv_head) * BLOCK + key % BLOCK)[:, None] * SIZE + lane
        stored = (key < end)[:, None] & (lane < SIZE)  # the rest may be NaN, which even a weight of 0 would spread
        scores = tl.dot(queries, tl.trans(tl.load(keys + at, stored, other=0)), input_precision="ieee")
        distance = position[:, None] - key[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores * SCALE, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        cached_values = tl.load(values + at, stored, other=0)
        mixed = tl.dot(weights.to(cached_values.dtype), cached_values, mixed * decay[:, None], input_precision="ieee")

    mixed /= total[:, None]
    part = (row * HEADS + head) * splits + split
    if splits == 1:
        tl.store(out + part[:, None] * SIZE + lane, mixed, inside)
    else:
        tl.store(parts + part[:, None] * SIZE + lane, mixed, inside)
        tl.store(log_totals + part, peak + tl.log2(total), token < tokens)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program averages the splits of one head of one row, weighted by their shares of the softmax.

    parts: [rows * heads, splits, SIZE]. log_totals: [rows * heads, splits]. out: [rows * heads, SIZE].
    """
    head = tl.program_id(0).to(tl.int64)
    split, lane = tl.arange(0, MAX_SPLITS), tl.arange(0, LANES)
    part = head * splits + split
    logs = tl.load(log_totals + part, split < splits, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    mixed = tl.load(parts + part[:, None] * SIZE + lane, (split < splits)[:, None] & (lane < SIZE), other=0)
    tl.store(out + head * SIZE + lane, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), lane < SIZE)
