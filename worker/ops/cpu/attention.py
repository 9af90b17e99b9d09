"""Paged attention on the CPU, in fp32. A query's result has the same bits whichever tile it falls in."""

import numpy as np
import torch
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from .. import AttentionMetadata, AttentionShape, KVTensors, LayerKV
from ..arrays import Floats, Ints
from ..plain.attention import Unplanned
from .arithmetic import ONE, ZERO, exponentiate, total
from .jit import inner, kernel, routine
from .simd import PANEL, TILE_ROWS, prefetch_start, product
from .thread_pool import TaskQueue, ThreadPool, parallel_for

_BLOCKS_AHEAD = 4  # how far ahead blocks are prefetched, since the hardware cannot tell where the next one lies
_BLOCKS_LOOKED_UP = 32  # so many of the next task's blocks have their pages looked up in advance

_NO_SINKS = np.zeros(0, np.float32)

_multiply_keys = product(BLOCK_SIZE)
_add_values = product(PANEL, accumulate=True)


def empty_kv(layers: int, blocks: int, kv_heads: int, head_size: int) -> KVTensors:
    """Allocates a KV cache. Untouched pages take no memory, so the cache grows as it is used.

    A layer's keys are [kv_heads, blocks, head_size, BLOCK_SIZE], and its values [kv_heads, blocks, BLOCK_SIZE,
    head_size padded to whole panels]. With the keys transposed, both halves of attention are `simd.product`.
    """
    keys = torch.empty(layers, kv_heads, blocks, head_size, BLOCK_SIZE)
    values = torch.empty(layers, kv_heads, blocks, BLOCK_SIZE, -(-head_size // PANEL) * PANEL)
    by_layer = list(map(LayerKV, keys, values))
    return KVTensors(keys.permute(0, 2, 1, 4, 3), values.transpose(1, 2)[..., :head_size], by_layer)


class CpuAttention(Unplanned):
    """`PagedAttention` on the CPU, over tensors from `empty_kv`."""

    def __init__(self, thread_pool: ThreadPool, shape: AttentionShape) -> None:
        self._thread_pool = thread_pool
        self._heads, kv_heads, self._head_size = shape
        self._tile_tokens = max(2 * TILE_ROWS // (self._heads // kv_heads), 1)

    def rotate_and_store(self, qkv: Tensor, cos_sin_cache: Tensor, kv: LayerKV, metadata: AttentionMetadata) -> None:
        heads = qkv.numpy().reshape(qkv.shape[0], -1, self._head_size)
        places, cached = row_places(metadata), (kv.keys.numpy(), kv.values.numpy())
        rotary = cos_sin_cache.numpy(), metadata.rotary_entries().numpy()
        self._thread_pool.run(_rotate_and_store, heads, self._heads, *rotary, *places, *cached)

    def attend(
        self,
        qkv: Tensor,
        kv: LayerKV,
        metadata: AttentionMetadata,
        window: int,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows = qkv.shape[0]
        heads, cached = qkv.numpy().reshape(rows, -1, self._head_size), (kv.keys.numpy(), kv.values.numpy())
        out = torch.empty(rows, self._heads * self._head_size)
        results = out.numpy().reshape(rows, self._heads, self._head_size)
        softmax = window, scale or self._head_size**-0.5, _NO_SINKS if sinks is None else sinks.numpy()
        places = *row_places(metadata), metadata.attended_ends().numpy()
        self._thread_pool.run(_attend, heads, *cached, *places, self._tile_tokens, *softmax, results)
        return out


def row_places(metadata: AttentionMetadata) -> tuple[Ints, Ints, Ints]:
    return metadata.positions.numpy(), metadata.req_indices.numpy(), metadata.block_tables.numpy()


@kernel
def _rotate_and_store(
    queue: TaskQueue,
    heads: Floats,
    query_heads: int,
    cos_sin_cache: Floats,
    rotary_rows: Ints,
    positions: Ints,
    req_indices: Ints,
    block_tables: Ints,
    keys: Floats,
    values: Floats,
) -> None:
    """One task rotates a row's queries and keys in place, and writes its keys and values to its block.

    heads: [rows, query_heads + 2 * kv_heads, head_size], or only the queries. keys, values: see `empty_kv`.
    The rest: see `AttentionMetadata`.
    """
    arguments = heads, query_heads, cos_sin_cache, rotary_rows, positions, req_indices, block_tables, keys, values
    parallel_for(queue, _rotate_and_store_row, len(heads), arguments)


@routine
def _rotate_and_store_row(
    row: int,
    heads: Floats,
    query_heads: int,
    cos_sin_cache: Floats,
    rotary_rows: Ints,
    positions: Ints,
    req_indices: Ints,
    block_tables: Ints,
    keys: Floats,
    values: Floats,
) -> None:
    kv_heads, size = (heads.shape[1] - query_heads) // 2, heads.shape[2]
    first_value = heads.shape[1] - kv_heads
    position = positions[row]
    block = block_tables[req_indices[row], position // BLOCK_SIZE]
    for head in range(first_value):
        _rotate(heads[row, head], cos_sin_cache[rotary_rows[row], 0], cos_sin_cache[rotary_rows[row], 1])
    for head in range(kv_heads):
        for i in range(size):
            keys[head, block, i, position % BLOCK_SIZE] = heads[row, query_heads + head, i]
        _scale(heads[row, first_value + head], ONE, values[head, block, position % BLOCK_SIZE, :size])


@routine
def _rotate(head: Floats, cosines: Floats, sines: Floats) -> None:
    xs, ys = head[: len(sines)], head[len(sines) :]
    for i in range(len(sines)):
        xs[i], ys[i] = xs[i] * cosines[i] - ys[i] * sines[i], ys[i] * cosines[i] + xs[i] * sines[i]


@routine
def _scale(source: Floats, factor: np.float32, target: Floats) -> None:
    """target = source * factor"""
    for i in range(len(target)):
        target[i] = source[i] * factor


@kernel
def _attend(
    queue: TaskQueue,
    heads: Floats,
    keys: Floats,
    values: Floats,
    positions: Ints,
    req_indices: Ints,
    block_tables: Ints,
    last_keys: Ints,
    tile_tokens: int,
    window: int,
    scale: float,
    sinks: Floats,
    out: Floats,
) -> None:
    """One task computes attention for one tile of rows, and the query heads that share one KV head.

    heads: [rows, heads or more, head_size]. keys, values: see `empty_kv`. positions, req_indices, last_keys: [rows].
    block_tables: [sequences, blocks]. sinks: [heads], or empty. out: [rows, heads, head_size].
    """
    places = positions, req_indices, block_tables, last_keys
    arguments = (heads, keys, values, *places, tile_tokens, window, scale, sinks, out)
    parallel_for(queue, _attend_head, len(heads) * len(keys), arguments)


@routine
def _attend_head(
    task: int,
    heads: Floats,
    keys: Floats,
    values: Floats,
    positions: Ints,
    req_indices: Ints,
    block_tables: Ints,
    last_keys: Ints,
    tile_tokens: int,
    window: int,
    scale: float,
    sinks: Floats,
    out: Floats,
) -> None:
    """The task of a tile's first row computes the whole tile, and the tasks of its other rows do nothing.

    Tiles are found here and not passed in, so that they may differ between the replays of a graph.
    """
    head, first = divmod(task, len(heads))
    if _continues_tile(first, positions, req_indices, tile_tokens):
        return
    end = first + 1
    while end < len(heads) and _continues_tile(end, positions, req_indices, tile_tokens):
        end += 1
    group = out.shape[1] // len(keys)
    rows, queries = slice(first, end), slice(head * group, (head + 1) * group)
    blocks = _blocks_read(block_tables[req_indices[first]], positions[first], last_keys[end - 1], window)
    next_head, next_row = divmod((task + end - first) % (len(keys) * len(heads)), len(heads))
    next_blocks = _blocks_read(block_tables[req_indices[next_row]], positions[next_row], last_keys[next_row], window)
    for block in next_blocks[:_BLOCKS_LOOKED_UP]:  # each is in a page of its own, and TLB misses are cheaper together
        prefetch_start(keys[next_head, block])
        prefetch_start(values[next_head, block])
    cached = keys[head], values[head], blocks, keys[next_head], next_blocks
    softmax = positions[first], last_keys[rows], window, np.float32(scale), sinks[queries]
    _attend_tile(heads[rows, queries], *cached, *softmax, out[rows, queries])


@routine
def _continues_tile(row: int, positions: Ints, req_indices: Ints, tile_tokens: int) -> bool:
    """Whether a row is in the same tile as the row before it."""
    return bool(
        row % tile_tokens and req_indices[row] == req_indices[row - 1] and positions[row] == positions[row - 1] + 1
    )


@routine
def _blocks_read(table: Ints, start: int, last_key: int, window: int) -> Ints:
    """The part of a block table that queries from position `start` on read. Earlier blocks may have been released."""
    return table[max(start + 1 - window, 0) // BLOCK_SIZE : last_key // BLOCK_SIZE + 1]


@routine
def _attend_tile(
    queries: Floats,
    keys: Floats,
    values: Floats,
    blocks: Ints,
    next_keys: Floats,
    next_blocks: Ints,
    start: int,
    last_keys: Ints,
    window: int,
    scale: np.float32,
    sinks: Floats,
    out: Floats,
) -> None:
    """Attention for one sequence's tokens from position `start` on, and the query heads that share one KV head.

    queries, out: [tokens, group, head_size]. keys, values: that KV head's cache, of which `blocks` are read.
    The prefetches run on through the keys, the values and then the next task's keys, so that memory is never idle.
    """
    tokens, group, size = queries.shape
    rows, first_key = tokens * group, max(start + 1 - window, 0) // BLOCK_SIZE * BLOCK_SIZE
    flat = np.empty((rows, size), np.float32)
    for row in range(rows):
        _scale(queries[row // group, row % group], ONE, flat[row])
    # Room for a whole last product, in an odd number of cache lines, so that the rows do not evict each other.
    scores = np.empty((rows, (len(blocks) + 1 | 1) * BLOCK_SIZE), np.float32)
    _score(flat, keys, values, blocks, scores)

    norms = np.empty(rows, np.float32)
    for row in range(rows):
        low, high = max(start + row // group + 1 - window, 0) - first_key, last_keys[row // group] + 1 - first_key
        peak, mass = _weigh(scores[row][: len(blocks) * BLOCK_SIZE], low, high, scale)
        sink = np.exp(sinks[row % group] - peak * scale) if len(sinks) else ZERO  # if infinite, the result is rightly 0
        norms[row] = ONE / (mass + sink)

    sums = np.zeros((rows, values.shape[2]), np.float32)
    _add_weighted_values(scores, values, blocks, last_keys[tokens - 1] + 1 - first_key, next_keys, next_blocks, sums)
    for row in range(rows):
        _scale(sums[row], norms[row], out[row // group, row % group])


@inner
def _score(queries: Floats, keys: Floats, values: Floats, blocks: Ints, scores: Floats) -> None:
    """scores = queries @ keys, a panel's width at a time. An odd last block is paired with itself."""
    count = len(blocks)
    for block in range(0, count, PANEL // BLOCK_SIZE):
        later, partner = block + _BLOCKS_AHEAD, min(block + 1, count - 1)
        first = keys[blocks[later]] if later < count else values[blocks[min(later - count, count - 1)]]
        second = keys[blocks[later + 1]] if later + 1 < count else values[blocks[min(later + 1 - count, count - 1)]]
        for top in range(0, len(queries), TILE_ROWS):
            band = slice(top, top + TILE_ROWS)
            target = scores[band, block * BLOCK_SIZE :]
            if PANEL > BLOCK_SIZE:
                _multiply_keys(target, queries[band], (keys[blocks[block]], keys[blocks[partner]]), (first, second))
            else:
                _multiply_keys(target, queries[band], keys[blocks[block]], first)


@inner
def _weigh(scores: Floats, low: int, high: int, scale: np.float32) -> tuple[np.float32, np.float32]:
    """Turns a row's scores from `low` to `high` into a softmax's numerators. Returns the top score, and their sum.

    The others become zero, and a term of zero leaves a sum's bits as they are.
    """
    scores[:low] = scores[high:] = -np.inf
    return exponentiate(scores, scale), total(scores[low:high])


@inner
def _add_weighted_values(
    scores: Floats, values: Floats, blocks: Ints, end: int, next_keys: Floats, next_blocks: Ints, sums: Floats
) -> None:
    """sums += scores @ values, over the first `end` tokens of the blocks."""
    count, panels = len(blocks), sums.shape[1] // PANEL
    for block in range(count):
        stored = values[blocks[block], : end - block * BLOCK_SIZE]  # what lies beyond may not even be finite
        later, last = block + _BLOCKS_AHEAD, len(next_blocks) - 1
        ahead = values[blocks[later]] if later < count else next_keys[next_blocks[min(later - count, last)]]
        share = -(-len(ahead) // panels)
        for top in range(0, len(sums), TILE_ROWS):
            band = slice(top, top + TILE_ROWS)
            weights = scores[band, block * BLOCK_SIZE :]
            for panel in range(panels):
                columns = slice(panel * PANEL, None)
                _add_values(sums[band, columns], weights, stored[:, columns], ahead[panel * share :][:share])
