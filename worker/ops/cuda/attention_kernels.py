"""The kernels of paged attention. `CudaAttention` plans their work.

Prefill and decode go through a range of keys with the same code, and merge spans with the same code, in order. So with
spans at fixed positions, a row has the same bits from either.

A softmax in progress is a tuple: each row's highest scaled score, the sum of its weights below that peak, and its sum
of weighted values. So is a context: the queries, their positions, one head's keys and values, a block table, the first
key that any of the queries sees, the number of keys stored, SCALE, and the last key that each query sees. The kernels
share these arguments:

    out: [rows, HEADS, SIZE]                    qkv: [rows, WIDTH, SIZE], with the queries first
    parts: [items, HEADS, SIZE]                 keys, values: [blocks, KV_HEADS, BLOCK_SIZE, SIZE]
    peaks, totals: [items, HEADS]               positions to last_keys: see `AttentionMetadata`

`window` is None if no context can outgrow it. sinks: [HEADS], or None. SCALE multiplies the scores, and includes
log2(e), so that the softmax can use exp2. LANES is SIZE, padded. A program takes TOGETHER heads of one KV head.
"""

import math

import triton
import triton.language as tl

from ....protocol.blocks import BLOCK_SIZE
from .fp8 import widen

_BLOCK = tl.constexpr(BLOCK_SIZE)
_LOG2_E = tl.constexpr(math.log2(math.e))
# Triton would compile anew for each alignment of these, which changes with a worker's limits.
UNALIGNED = ["positions", "req_indices", "block_tables", "last_keys", "table_width", "window"]


@triton.jit
def read_plan(plan: tl.tensor) -> tl.tuple:
    """The parts of a plan, which starts with the numbers of tiles, items and split rows, and the keys in a span.

    tiles: [tiles, 2] of a first row and a number of tokens. firsts: [split rows + 1], where the items of each row that
    has several begin. items: [items, 2] of a row and the first key of a span. The split rows' items come first.
    """
    tiles = plan + 4
    firsts = tiles + 2 * tl.load(plan)
    return tiles, firsts, firsts + tl.load(plan + 2) + 1


@triton.jit(do_not_specialize=UNALIGNED)
def prefill(
    out: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    block_tables: tl.tensor,
    plan: tl.tensor,
    last_keys: tl.tensor | None,
    table_width: tl.tensor,
    window: tl.tensor | None,
    sinks: tl.tensor | None,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    TOGETHER: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program attends ROWS pairs of a token and a head to their whole context, for one tile after another.

    With no SPAN, a context has one softmax.
    """
    TOKENS: tl.constexpr = ROWS // TOGETHER
    first_head = tl.program_id(0) % (HEADS // TOGETHER) * TOGETHER
    skipped = tl.program_id(0) // (HEADS // TOGETHER) * TOKENS  # of a planned tile, which other programs take
    token, head = tl.arange(0, ROWS) // TOGETHER, first_head + tl.arange(0, ROWS) % TOGETHER
    tiles = read_plan(plan)[0]
    # What the compiler would hoist out of these loops would take registers that their work needs.
    for tile in tl.range(tl.program_id(1), tl.load(plan), tl.num_programs(1), disable_licm=True):
        first_row = tl.load(tiles + 2 * tile).to(tl.int64) + skipped
        tokens = tl.minimum(tl.load(tiles + 2 * tile + 1) - skipped, TOKENS)
        if tokens > 0:
            first_position = tl.load(positions + first_row)
            queries = load_heads(qkv + first_row * WIDTH * SIZE, token * WIDTH + head, token < tokens, SIZE, LANES)
            table = block_tables + tl.load(req_indices + first_row).to(tl.int64) * table_width
            offset, end = first_head // (HEADS // KV_HEADS) * _BLOCK * SIZE, first_position + tokens
            seen = _oldest_key(first_position, window, 1)
            position = first_position + token
            last = position
            if last_keys is not None:
                last = tl.load(last_keys + first_row + tl.minimum(token, tokens - 1))
                end = tl.load(last_keys + first_row + tokens - 1) + 1
            context = queries, position, keys + offset, values + offset, table, seen, end, SCALE, last

            oldest = _oldest_key(first_position, window, KEYS)
            if SPAN is None:
                softmax = _attend_context(context, window, oldest, first_position, KV_HEADS, SIZE, KEYS)
            else:
                softmax = empty_softmax(ROWS, LANES)
                for begin in tl.range(oldest // SPAN * SPAN, end, SPAN, disable_licm=True):
                    start, stop = tl.maximum(begin, oldest), tl.minimum(begin + SPAN, end)
                    softmax = merge_softmax(softmax, _attend_span(context, window, start, stop, KV_HEADS, SIZE, KEYS))
            attended = finish_softmax(softmax, sinks, head)
            store_heads(out + first_row * HEADS * SIZE, token * HEADS + head, token < tokens, attended, SIZE)


@triton.jit(do_not_specialize=UNALIGNED)
def decode(
    out: tl.tensor,
    parts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    block_tables: tl.tensor,
    plan: tl.tensor,
    last_keys: tl.tensor | None,
    table_width: tl.tensor,
    window: tl.tensor | None,
    sinks: tl.tensor | None,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    TOGETHER: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program attends TOGETHER heads of a row to one span of its context, for one item after another.

    If that is the whole context the result goes to `out`. Otherwise its softmax is left for `merge_spans`.
    """
    first_head = tl.program_id(0) * TOGETHER
    head, inside = first_head + tl.arange(0, ROWS), tl.arange(0, ROWS) < TOGETHER
    _, _, items = read_plan(plan)
    span = tl.load(plan + 3)
    for item in range(tl.program_id(1), tl.load(plan + 1), tl.num_programs(1)):
        row, begin = tl.load(items + 2 * item).to(tl.int64), tl.load(items + 2 * item + 1)
        position = tl.load(positions + row)
        last = position if last_keys is None else tl.load(last_keys + row)
        queries = load_heads(qkv, row * WIDTH + head, inside, SIZE, LANES)
        table = block_tables + tl.load(req_indices + row).to(tl.int64) * table_width
        offset = first_head // (HEADS // KV_HEADS) * _BLOCK * SIZE
        same, seen = tl.full([ROWS], position, tl.int32), _oldest_key(position, window, 1)
        context = (
            queries,
            same,
            keys + offset,
            values + offset,
            table,
            seen,
            last + 1,
            SCALE,
            tl.full([ROWS], last, tl.int32),
        )
        oldest, length = _oldest_key(position, window, KEYS), span
        if SPAN is None and window is not None:  # the plan knows of no window, so the row's items share out its keys
            length = tl.cdiv(last + 1 - oldest, (last // span + 1) * KEYS) * KEYS
            begin = oldest + begin // span * length
        start, stop = tl.maximum(begin, oldest), tl.minimum(begin + length, last + 1)
        peak, total, mixed = _attend_span(context, window, start, stop, KV_HEADS, SIZE, KEYS)
        if last < span:
            attended = finish_softmax((peak, total, mixed), sinks, tl.minimum(head, HEADS - 1))
            store_heads(out, row * HEADS + head, inside, attended, SIZE)
        else:
            store_heads(parts, item * HEADS + head, inside, mixed, SIZE)
            tl.store(peaks + item * HEADS + head, peak, inside)
            tl.store(totals + item * HEADS + head, total, inside)


@triton.jit
def merge_spans(
    out: tl.tensor,
    parts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    plan: tl.tensor,
    sinks: tl.tensor | None,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """One program merges the spans of one head of a split row, AT_ONCE at a time, for one row after another."""
    _, firsts, items = read_plan(plan)
    for split in range(tl.program_id(1), tl.load(plan + 2), tl.num_programs(1)):
        first, end = tl.load(firsts + split), tl.load(firsts + split + 1)
        softmax = empty_softmax(1, LANES)
        for start in tl.range(first, end, AT_ONCE, num_stages=4):
            item = start + tl.arange(0, AT_ONCE)
            part, inside = item * HEADS + tl.program_id(0), item < end
            own_peaks = tl.load(peaks + part, inside, other=-1e30)
            peak = tl.max(own_peaks, 0, keep_dims=True)
            weights = tl.exp2(own_peaks - peak)  # exactly 1, for a span that is taken alone
            total = tl.sum(weights * tl.load(totals + part, inside, other=0), 0, keep_dims=True)
            mixed = tl.sum(weights[:, None] * load_heads(parts, part, inside, SIZE, LANES), 0, keep_dims=True)
            softmax = merge_softmax(softmax, (peak, total, mixed))
        row, head = tl.load(items + 2 * first).to(tl.int64), tl.program_id(0) + tl.arange(0, 1)
        store_heads(out, row * HEADS + head, head >= 0, finish_softmax(softmax, sinks, head), SIZE)


@triton.jit
def _attend_span(
    context: tl.tuple,
    window: tl.tensor | None,
    start: tl.tensor,
    stop: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The softmax over the keys from `start` to `stop`."""
    softmax = empty_softmax(context[0].shape[0], context[0].shape[1])
    for first in tl.range(start, stop, KEYS, disable_licm=True):
        softmax = _attend_keys(softmax, context, window, first, KV_HEADS, SIZE, KEYS, True)
    return softmax


@triton.jit
def _attend_context(
    context: tl.tuple,
    window: tl.tensor | None,
    oldest: tl.tensor,
    first_position: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The softmax over all keys from `oldest`. Only those at a window's edge, and on the diagonal, need a mask."""
    softmax = empty_softmax(context[0].shape[0], context[0].shape[1])
    diagonal, end = (first_position + 1) // KEYS * KEYS, context[6]
    if window is not None:
        edge_end = tl.minimum(_oldest_key(end - 2 + KEYS, window, KEYS), diagonal)
        for first in tl.range(oldest, edge_end, KEYS, num_stages=1):
            softmax = _attend_keys(softmax, context, window, first, KV_HEADS, SIZE, KEYS, True)
        oldest = tl.maximum(oldest, edge_end)
    for first in range(oldest, diagonal, KEYS):
        softmax = _attend_keys(softmax, context, window, first, KV_HEADS, SIZE, KEYS, False)
    for first in tl.range(diagonal, end, KEYS, num_stages=1):
        softmax = _attend_keys(softmax, context, window, first, KV_HEADS, SIZE, KEYS, True)
    return softmax


@triton.jit
def _attend_keys(
    softmax: tl.tuple,
    context: tl.tuple,
    window: tl.tensor | None,
    first: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Takes the softmax on over the KEYS keys from `first`. A row that sees none of them keeps its bits."""
    peak, total, mixed = softmax
    queries, position, keys, values, table, oldest, end, scale, last = context
    key = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
    # What is not stored yet, or has left the window, may be NaN, which even a weight of 0 would spread.
    stored = key < end if MASKED else tl.full([KEYS], True, tl.int1)
    if MASKED and window is not None:
        stored &= key >= oldest
    place = tl.load(table + key // _BLOCK, stored, other=0).to(tl.int64) * (KV_HEADS * _BLOCK) + key % _BLOCK
    cached_keys = widen(load_heads(keys, place, stored, SIZE, queries.shape[1]), queries.dtype)
    scores = tl.dot(queries, tl.trans(cached_keys), input_precision="ieee")
    if MASKED:
        seen = key[None, :] <= last[:, None]
        if window is not None:
            seen &= position[:, None] - key[None, :] < window
        scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(tl.fma(scores, scale, -higher[:, None])), tl.exp2(peak - higher)
    cached_values = widen(load_heads(values, place, stored, SIZE, queries.shape[1]), queries.dtype)
    mixed = tl.dot(weights.to(queries.dtype), cached_values, mixed * decay[:, None], input_precision="ieee")
    return higher, tl.fma(total, decay, tl.sum(weights, 1)), mixed


@triton.jit
def merge_softmax(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """The softmax over the keys of both. Merging with an empty one changes no bit."""
    higher = tl.maximum(earlier[0], later[0])
    old, new = tl.exp2(earlier[0] - higher), tl.exp2(later[0] - higher)
    return higher, tl.fma(earlier[1], old, later[1] * new), tl.fma(earlier[2], old[:, None], later[2] * new[:, None])


@triton.jit
def finish_softmax(softmax: tl.tuple, sinks: tl.tensor | None, head: tl.tensor) -> tl.tensor:
    """Each row's result, from its softmax over all its keys. The sink of its `head` joins the denominator."""
    peak, total, mixed = softmax
    if sinks is not None:
        total += tl.exp2(tl.fma(tl.load(sinks + head), _LOG2_E, -peak))
    return mixed / total[:, None]


@triton.jit
def empty_softmax(ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """The softmax over no keys. Its peak is finite, so that it makes no NaN."""
    return tl.full([ROWS], -1e30, tl.float32), tl.full([ROWS], 0, tl.float32), tl.full([ROWS, LANES], 0, tl.float32)


@triton.jit
def _oldest_key(position: tl.tensor, window: tl.tensor | None, KEYS: tl.constexpr) -> tl.tensor:
    """The start of the first tile of keys that a position sees any of."""
    return position * 0 if window is None else tl.maximum(position + 1 - window, 0) // KEYS * KEYS


@triton.jit
def load_heads(
    source: tl.tensor, heads: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """These rows of source: [any, SIZE], padded with zeros. -> [heads, LANES]"""
    lane = tl.arange(0, LANES)[None, :]
    inside = inside[:, None] if SIZE == LANES else inside[:, None] & (lane < SIZE)
    return tl.load(source + heads[:, None] * SIZE + lane, inside, other=0.0)


@triton.jit
def store_heads(target: tl.tensor, heads: tl.tensor, inside: tl.tensor, x: tl.tensor, SIZE: tl.constexpr) -> None:
    lane = tl.arange(0, x.shape[1])[None, :]
    tl.store(target + heads[:, None] * SIZE + lane, x, inside[:, None] & (lane < SIZE))
