"""The kernels of latent attention. `CudaLatentAttention` launches them, on plans that `read_plan` describes.

A query's plain part is *absorbed*: multiplied by its head's matrix for keys, so that it can score a latent directly. A
row's result is then a weighted mean of latents, which another product turns into values. The kernels share these:

    queries: [rows, HEADS, QUERY], each ending in its ROTARY numbers    cache: [blocks, BLOCK_SIZE, LATENT + ROTARY]
    absorbed, mixed: [rows, HEADS, LATENT]                              parts, peaks, totals: see `attention_kernels`
    positions, req_indices, block_tables, plan: `AttentionMetadata`     bounds: see `latent_expansion`

A program takes PAIRS consecutive pairs of a token and a head. The cache is the left operand of both products, so that
16 heads are enough for Hopper's wide instruction. Softmaxes and SCALE are as in `attention_kernels`.
"""

import triton
import triton.language as tl

from ....protocol.blocks import BLOCK_SIZE
from ..latent import LATENT_NORM_EPS
from .attention_kernels import UNALIGNED, empty_softmax, load_heads, merge_softmax, read_plan, store_heads
from .fp8 import narrow, widen
from .latent_expansion import expanded_rows_before

_BLOCK, _EPS = tl.constexpr(BLOCK_SIZE), tl.constexpr(LATENT_NORM_EPS)


@triton.jit(do_not_specialize=UNALIGNED)
def store_latents(
    queries: tl.tensor,
    compressed: tl.tensor,
    norm_weight: tl.tensor,
    cos_sin_cache: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    QUERY: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    LANES: tl.constexpr,
    ROTARY_LANES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """One program rotates TOGETHER of a row's queries in place. A row's first also stores its entry in the cache."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    pair = tl.arange(0, ROTARY_LANES // 2)[None, :]
    turns, angle = pair < ROTARY // 2, cos_sin_cache + position * ROTARY + pair
    rotation = tl.load(angle, turns), tl.load(angle + ROTARY // 2, turns)
    first = pair * 2 if INTERLEAVED else pair
    APART: tl.constexpr = 1 if INTERLEAVED else ROTARY // 2
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    turning = queries + (row * HEADS + head + 1) * QUERY - ROTARY + first
    _rotate(turning, turning, APART, rotation, turns & (head < HEADS))
    if tl.program_id(1) == 0:
        table = block_tables + tl.load(req_indices + row).to(tl.int64) * table_width
        place = tl.load(table + position // _BLOCK).to(tl.int64) * _BLOCK + position % _BLOCK
        source, entry = compressed + row * (LATENT + ROTARY), cache + place * (LATENT + ROTARY)
        lane = tl.arange(0, LANES)
        latent = tl.load(source + lane, lane < LATENT, other=0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent, 0) / LATENT + _EPS)
        latent *= tl.load(norm_weight + lane, lane < LATENT, other=0).to(tl.float32)
        tl.store(entry + lane, narrow(latent, cache.dtype.element_ty), lane < LATENT)
        _rotate(source + LATENT + first, entry + LATENT + first, APART, rotation, turns)


@triton.jit
def _rotate(source: tl.tensor, target: tl.tensor, APART: tl.constexpr, rotation: tl.tuple, mask: tl.tensor) -> None:
    """Turns pairs of numbers. `source` and `target` point to the first of each."""
    cosines, sines = rotation
    xs, ys = tl.load(source, mask).to(tl.float32), tl.load(source + APART, mask).to(tl.float32)
    tl.store(target, narrow(xs * cosines - ys * sines, target.dtype.element_ty), mask)
    tl.store(target + APART, narrow(ys * cosines + xs * sines, target.dtype.element_ty), mask)


@triton.jit(do_not_specialize=UNALIGNED)
def prefill_latents(
    mixed: tl.tensor,
    log_totals: tl.tensor,
    bounds: tl.tensor | None,
    absorbed: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    block_tables: tl.tensor,
    plan: tl.tensor,
    table_width: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    QUERY: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    LANES: tl.constexpr,
    ROTARY_LANES: tl.constexpr,
    SPAN: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program attends PAIRS pairs of a tile to their context, for one tile after another.

    The rows of an expanded chunk see only what was cached before it. log_totals: [rows, HEADS] gets the log2 of each
    softmax's denominator, by which `merge_expanded` weighs the result. With no SPAN, a context has one softmax.
    """
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    tiles = read_plan(plan)[0]
    for tile in tl.range(tl.program_id(1), tl.load(plan), tl.num_programs(1), disable_licm=True):
        row, tokens = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
        first_position = tl.load(positions + row)
        end = first_position + tokens
        if bounds is not None:
            before = expanded_rows_before(bounds, row)
            end = tl.where(before < 0, end, first_position - before)
        if end > 0 and tl.program_id(0) * PAIRS < tokens * HEADS:
            skipped, inside = row.to(tl.int64) * HEADS, pair < tokens * HEADS
            plain = load_heads(absorbed + skipped * LATENT, pair, inside, LATENT, LANES)
            turned = _load_ends(queries + skipped * QUERY, pair, inside, QUERY, ROTARY, ROTARY_LANES)
            table = block_tables + tl.load(req_indices + row).to(tl.int64) * table_width
            context = plain, turned, first_position + pair // HEADS, cache, table, SCALE
            if SPAN is None:
                softmax = _attend_span(context, 0, end, LATENT, ROTARY, KEYS)
            else:
                softmax = empty_softmax(PAIRS, LANES)
                for begin in tl.range(0, end, SPAN, disable_licm=True):
                    stop = tl.minimum(begin + SPAN, end)
                    softmax = merge_softmax(softmax, _attend_span(context, begin, stop, LATENT, ROTARY, KEYS))
            store_heads(mixed + skipped * LATENT, pair, inside, softmax[2] / softmax[1][:, None], LATENT)
            tl.store(log_totals + skipped + pair, softmax[0] + tl.log2(softmax[1]), inside)


@triton.jit(do_not_specialize=UNALIGNED)
def decode_latents(
    mixed: tl.tensor,
    parts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    absorbed: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    block_tables: tl.tensor,
    plan: tl.tensor,
    table_width: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    QUERY: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    LANES: tl.constexpr,
    ROTARY_LANES: tl.constexpr,
    SPAN: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program attends PAIRS heads of a row to one span of its context, for one item after another.

    If that is the whole context the result goes to `mixed`. Otherwise its softmax is left for `merge_spans`.
    """
    head = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    items, span, inside = read_plan(plan)[2], tl.load(plan + 3), head < HEADS
    for item in tl.range(tl.program_id(1), tl.load(plan + 1), tl.num_programs(1), disable_licm=True):
        row, begin = tl.load(items + 2 * item).to(tl.int64), tl.load(items + 2 * item + 1)
        position = tl.load(positions + row)
        plain = load_heads(absorbed + row * HEADS * LATENT, head, inside, LATENT, LANES)
        turned = _load_ends(queries + row * HEADS * QUERY, head, inside, QUERY, ROTARY, ROTARY_LANES)
        table = block_tables + tl.load(req_indices + row).to(tl.int64) * table_width
        context = plain, turned, tl.full([PAIRS], position, tl.int32), cache, table, SCALE
        peak, total, sums = _attend_span(context, begin, tl.minimum(begin + span, position + 1), LATENT, ROTARY, KEYS)
        if position < span:
            store_heads(mixed + row * HEADS * LATENT, head, inside, sums / total[:, None], LATENT)
        else:
            store_heads(parts + item * HEADS * LATENT, head, inside, sums, LATENT)
            tl.store(peaks + item * HEADS + head, peak, inside)
            tl.store(totals + item * HEADS + head, total, inside)


@triton.jit
def _attend_span(
    context: tl.tuple, start: tl.tensor, stop: tl.tensor, LATENT: tl.constexpr, ROTARY: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """The softmax over the keys from `start` to `stop`. A pair that sees none of a tile's keys keeps its bits.

    A context is the pairs' absorbed and rotary parts, their positions, the cache, a block table and SCALE.
    """
    plain, turned, position, cache, table, scale = context
    peak, total = tl.full(position.shape, -1e30, tl.float32), tl.full(position.shape, 0, tl.float32)
    sums, lane = tl.full([plain.shape[1], plain.shape[0]], 0, tl.float32), tl.arange(0, plain.shape[1])[None, :]
    for first in tl.range(start, stop, KEYS, disable_licm=True):
        key = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        stored = key < stop  # what is not stored yet may be NaN, which even a weight of 0 would spread
        place = tl.load(table + key // _BLOCK, stored, other=0).to(tl.int64) * _BLOCK + key % _BLOCK
        held = stored[:, None] if plain.shape[1] == LATENT else stored[:, None] & (lane < LATENT)
        latents = widen(tl.load(cache + place[:, None] * (LATENT + ROTARY) + lane, held, other=0.0), plain.dtype)
        keys = widen(_load_ends(cache, place, stored, LATENT + ROTARY, ROTARY, turned.shape[1]), plain.dtype)
        scores = tl.dot(keys, tl.trans(turned), input_precision="ieee")
        scores = tl.dot(latents, tl.trans(plain), scores, input_precision="ieee")
        scores = tl.where(stored[:, None] & (key[:, None] <= position[None, :]), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 0) * scale)
        weights, decay = tl.exp2(tl.fma(scores, scale, -higher[None, :])), tl.exp2(peak - higher)
        sums = tl.dot(tl.trans(latents), weights.to(plain.dtype), sums * decay[None, :], input_precision="ieee")
        peak, total = higher, tl.fma(total, decay, tl.sum(weights, 0))
    return peak, total, tl.trans(sums)


@triton.jit
def _load_ends(
    source: tl.tensor, rows: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The last SIZE numbers of these rows of source: [any, WIDTH], padded with zeros. -> [rows, LANES]"""
    lane = tl.arange(0, LANES)[None, :]
    inside = inside[:, None] if SIZE == LANES else inside[:, None] & (lane < SIZE)
    return tl.load(source + rows[:, None] * WIDTH + (WIDTH - SIZE) + lane, inside, other=0.0)


@triton.jit(do_not_specialize=["rows"])
def multiply_heads(
    y: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program computes a [ROWS, COLUMNS] tile of one head's product, adding each output's terms in order.

    y: [rows, heads, OUTPUTS]. x: [rows, heads, WIDTH], of which the first INPUTS count. weights: [heads, INPUTS,
    OUTPUTS], with these strides. The grid's last axis is the heads.
    """
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(2)
    output, at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    pair = row.to(tl.int64) * tl.num_programs(2) + head
    sums = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        across, down = first + at[None, :], first + at[:, None]
        left = tl.load(x + pair * WIDTH + across, (row < rows) & (across < INPUTS), other=0.0)
        place = head * HEAD_STRIDE + down * INPUT_STRIDE + output * OUTPUT_STRIDE
        right = tl.load(weights + place, (down < INPUTS) & (output < OUTPUTS), other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(y + pair * OUTPUTS + output, sums, (row < rows) & (output < OUTPUTS))
