"""Rotates queries and keys, and puts keys and values in their blocks, in one pass over each row."""

import triton
import triton.language as tl
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from .. import AttentionMetadata, AttentionShape, LayerKV
from .fp8 import narrow
from .tiling import padded, warps_for

_HEADS_PER_PROGRAM = 8


def rotate_and_store(
    shape: AttentionShape, qkv: Tensor, cos_sin_cache: Tensor, kv: LayerKV, metadata: AttentionMetadata
) -> None:
    """See `PagedAttention.rotate_and_store`."""
    half = shape.head_size // 2
    grid = qkv.shape[0], -(-(shape.heads + 2 * shape.kv_heads) // _HEADS_PER_PROGRAM)
    constants = shape.heads, shape.kv_heads, half, BLOCK_SIZE, _HEADS_PER_PROGRAM, padded(half)
    warps = warps_for(_HEADS_PER_PROGRAM * padded(half))
    places = metadata.positions, metadata.req_indices, metadata.block_tables, metadata.block_tables.stride(0)
    _rotate_and_store[grid](qkv, *kv, cos_sin_cache, *places, *constants, num_warps=warps)


# Triton would compile anew for each alignment of these, which changes with a worker's limits.
@triton.jit(do_not_specialize=["positions", "req_indices", "block_tables", "table_width"])
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos_sin_cache: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    TOGETHER: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program takes TOGETHER heads of a row: it rotates queries in place, and stores rotated keys and values.

    qkv: [rows, HEADS + 2 * KV_HEADS, 2 * HALF]. keys, values: [blocks, KV_HEADS, BLOCK, 2 * HALF]. cos_sin_cache:
    [positions, 2, HALF]. positions, req_indices, block_tables: see `AttentionMetadata`.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]  # queries, then keys, then values
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    lane = tl.arange(0, LANES)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (lane < HALF)

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + lane
    xs, ys = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    position, table = tl.load(positions + row), block_tables + tl.load(req_indices + row).to(tl.int64) * table_width
    block = tl.load(table + position // BLOCK).to(tl.int64)
    rotation = cos_sin_cache + position * 2 * HALF + lane + 0 * head  # as wide as the rest, to share their layout
    cosines, sines = (
        tl.load(rotation, inside & ~is_value, other=1),
        tl.load(rotation + HALF, inside & ~is_value, other=0),
    )
    xs, ys = xs * cosines - ys * sines, ys * cosines + xs * sines

    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    at = ((block * KV_HEADS + kv_head) * BLOCK + position % BLOCK) * 2 * HALF + lane
    _store_halves(source, xs, ys, inside & is_query, HALF)
    _store_halves(keys + at, xs, ys, inside & ~is_query & ~is_value, HALF)
    _store_halves(values + at, xs, ys, inside & is_value, HALF)


@triton.jit
def _store_halves(target: tl.tensor, xs: tl.tensor, ys: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(target, narrow(xs, target.dtype.element_ty), mask)
    tl.store(target + HALF, narrow(ys, target.dtype.element_ty), mask)
