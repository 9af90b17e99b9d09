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
    width, half, pairs = qkv.shape[1] // shape.head_size, shape.head_size // 2, cos_sin_cache.shape[2]
    grid = qkv.shape[0], -(-width // _HEADS_PER_PROGRAM)
    constants = width, shape.heads, shape.kv_heads, half, pairs, BLOCK_SIZE, _HEADS_PER_PROGRAM, padded(half)
    warps = warps_for(_HEADS_PER_PROGRAM * padded(half))
    places = metadata.positions, metadata.req_indices, metadata.block_tables, metadata.block_tables.stride(0)
    _rotate_and_store[grid](qkv, *kv, cos_sin_cache, metadata.rotary_rows, *places, *constants, num_warps=warps)


# Triton would compile anew for each alignment of these, which changes with a worker's limits.
@triton.jit(do_not_specialize=["rotary_rows", "positions", "req_indices", "block_tables", "table_width"])
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos_sin_cache: tl.tensor,
    rotary_rows: tl.tensor | None,
    positions: tl.tensor,
    req_indices: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOGETHER: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program takes TOGETHER heads of a row: it rotates queries in place, and stores rotated keys and values.

    qkv: [rows, WIDTH, 2 * HALF], perhaps of queries alone. keys, values: [blocks, KV_HEADS, BLOCK, 2 * HALF].
    cos_sin_cache: [positions, 2, PAIRS]. rotary_rows, positions, req_indices, block_tables: see `AttentionMetadata`.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]  # queries, then keys, then values
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    lane = tl.arange(0, LANES)[None, :]
    inside = (head < WIDTH) & (lane < HALF)
    # Each lane takes two of a head's numbers: a pair that turns, or past those, two that stay as they are.
    first, second = lane, lane + HALF
    if PAIRS < HALF:
        first, second = tl.where(lane < PAIRS, lane, lane + PAIRS), tl.where(lane < PAIRS, lane + PAIRS, second)

    source = qkv + (row * WIDTH + head) * 2 * HALF
    xs, ys = tl.load(source + first, inside).to(tl.float32), tl.load(source + second, inside).to(tl.float32)
    position, table = tl.load(positions + row), block_tables + tl.load(req_indices + row).to(tl.int64) * table_width
    entry = position if rotary_rows is None else tl.load(rotary_rows + row)
    rotation = cos_sin_cache + entry * 2 * PAIRS + lane + 0 * head  # as wide as the rest, to share their layout
    turns = ~is_value & (lane < PAIRS)
    cosines, sines = tl.load(rotation, turns, other=1), tl.load(rotation + PAIRS, turns, other=0)
    pairs = first, xs * cosines - ys * sines, second, ys * cosines + xs * sines

    _store_pairs(source, pairs, inside & is_query)
    if WIDTH > HEADS:
        block = tl.load(table + position // BLOCK).to(tl.int64)
        kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
        at = ((block * KV_HEADS + kv_head) * BLOCK + position % BLOCK) * 2 * HALF
        _store_pairs(keys + at, pairs, inside & ~is_query & ~is_value)
        _store_pairs(values + at, pairs, inside & is_value)


@triton.jit
def _store_pairs(heads: tl.tensor, pairs: tl.tuple, mask: tl.tensor) -> None:
    first, xs, second, ys = pairs
    tl.store(heads + first, narrow(xs, heads.dtype.element_ty), mask)
    tl.store(heads + second, narrow(ys, heads.dtype.element_ty), mask)
