"""Latent attention on the CPU, in fp32. Each row is attended by itself, so its bits depend on nothing beside it."""

import numpy as np
import torch
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from .. import AttentionMetadata
from ..arrays import Floats, Ints
from ..latent import LATENT_NORM_EPS, LatentShape
from ..plain.attention import Unplanned
from .arithmetic import ONE, exp, inverse_rms, maximum, total
from .attention import row_places
from .encoding import Encoding
from .jit import inner, kernel, routine
from .linear import BAND_ROWS
from .packing import PackedMatrices, Panels, exact_dtype
from .simd import PANEL, TILE_ROWS, multiply_add, product
from .storage import Arena
from .thread_pool import TaskQueue, ThreadPool, parallel_for

_HEADS = 16  # heads in one task. They fill the vector lanes of its scores, so the cache needs no transposed copy
_SPAN_BLOCKS = 8  # blocks that are scored and then summed, while they are still in the L2 cache
_EVEN_ROWS = min(TILE_ROWS, 8)  # cuts 16 rows into tiles of about equal heights

_multiply_panel = product(PANEL)
_multiply_queries = product(_HEADS, heights=range(1, _EVEN_ROWS + 1))
_add_latents = product(PANEL, accumulate=True, heights=range(1, _EVEN_ROWS + 1))


class CpuLatentAttention(Unplanned):
    """`PagedLatentAttention` on the CPU. It never expands a latent, in prefill either."""

    def __init__(self, thread_pool: ThreadPool, arena: Arena, shape: LatentShape, expansion: Tensor) -> None:
        self._thread_pool, self._shape = thread_pool, shape
        to_keys, to_values = shape.split_expansion(expansion)
        self._absorb, self._to_values = _packed(arena, to_keys.mT), _packed(arena, to_values)

    def rotate_and_store(
        self,
        queries: Tensor,
        compressed: Tensor,
        norm_weight: Tensor,
        cos_sin_cache: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        inputs = self._by_head(queries), compressed.numpy(), norm_weight.numpy(), cos_sin_cache.numpy()
        self._thread_pool.run(_rotate_and_store, *inputs, self._shape.interleaved, *row_places(metadata), cache.numpy())

    def attend(self, queries: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float) -> Tensor:
        shape = self._shape
        mixed = self._multiply(queries, self._absorb)
        inputs = self._by_head(queries), cache.numpy(), *row_places(metadata), shape.latent_size, scale
        self._thread_pool.run(_attend, *inputs, self._by_head(mixed))
        values = self._multiply(mixed, self._to_values)
        if shape.value_size < self._to_values.padded_outputs:
            values = values[:, :, : shape.value_size].contiguous()
        return values.view(len(queries), -1)

    def _multiply(self, x: Tensor, matrices: PackedMatrices) -> Tensor:
        """Multiplies the first numbers of each head by that head's matrix. -> [rows, heads, padded outputs]"""
        y = torch.empty(x.shape[0], self._shape.heads, matrices.padded_outputs)
        weights = matrices.panels, matrices.encoding, matrices.inputs
        self._thread_pool.run(_multiply_heads, self._by_head(x), *weights, y.numpy())
        return y

    def _by_head(self, x: Tensor) -> Floats:
        return x.numpy().reshape(x.shape[0], self._shape.heads, -1)


def _packed(arena: Arena, weights: Tensor) -> PackedMatrices:
    """weights: [heads, outputs, inputs]"""
    matrices = PackedMatrices(arena, len(weights), weights[0], False, exact_dtype(weights))
    for head, weight in enumerate(weights):
        matrices.put(head, weight, None)
    return matrices


@kernel
def _multiply_heads(queue: TaskQueue, x: Floats, panels: Panels, encoding: Encoding, inputs: int, y: Floats) -> None:
    """One task multiplies a band of rows of one head by that head's matrix.

    x: [rows, heads, inputs or more]. panels: [heads, panels, bytes]. y: [rows, heads, panels * PANEL].
    """
    parallel_for(queue, _multiply_head, -(-len(x) // BAND_ROWS) * len(panels), (x, panels, encoding, inputs, y))


@inner
def _multiply_head(task: int, x: Floats, panels: Panels, encoding: Encoding, inputs: int, y: Floats) -> None:
    band, head = divmod(task, len(panels))
    count, end = panels.shape[1], min((band + 1) * BAND_ROWS, len(x))
    for panel in range(count):
        following = panels[(head + (panel + 1) // count) % len(panels), (panel + 1) % count]
        for top in range(band * BAND_ROWS, end, TILE_ROWS):
            rows = slice(top, top + TILE_ROWS)
            _multiply_panel(
                y[rows, head, panel * PANEL :], x[rows, head, :inputs], panels[head, panel], following, encoding
            )


@kernel
def _rotate_and_store(
    queue: TaskQueue,
    queries: Floats,
    compressed: Floats,
    norm_weight: Floats,
    cos_sin_cache: Floats,
    interleaved: bool,
    positions: Ints,
    req_indices: Ints,
    block_tables: Ints,
    cache: Floats,
) -> None:
    """One task rotates a row's queries in place, and writes its normalised latent and its rotated key to its block.

    queries: [rows, heads, query_size]. The rest: see `PagedLatentAttention` and `AttentionMetadata`.
    """
    rotation = cos_sin_cache, interleaved
    arguments = (queries, compressed, norm_weight, *rotation, positions, req_indices, block_tables, cache)
    parallel_for(queue, _rotate_and_store_row, len(queries), arguments)


@routine
def _rotate_and_store_row(
    row: int,
    queries: Floats,
    compressed: Floats,
    norm_weight: Floats,
    cos_sin_cache: Floats,
    interleaved: bool,
    positions: Ints,
    req_indices: Ints,
    block_tables: Ints,
    cache: Floats,
) -> None:
    position, latent_size = positions[row], len(norm_weight)
    entry = cache[block_tables[req_indices[row], position // BLOCK_SIZE], position % BLOCK_SIZE]
    factor = inverse_rms(compressed[row][:latent_size], LATENT_NORM_EPS)
    for i in range(latent_size):
        entry[i] = compressed[row, i] * factor * norm_weight[i]
    for i in range(latent_size, len(entry)):
        entry[i] = compressed[row, i]
    _rotate_end(entry, cos_sin_cache[position], interleaved)
    for head in range(queries.shape[1]):
        _rotate_end(queries[row, head], cos_sin_cache[position], interleaved)


@routine
def _rotate_end(vector: Floats, cos_sin: Floats, interleaved: bool) -> None:
    """Turns the last numbers of a vector in place. cos_sin: [2, pairs]"""
    pairs = cos_sin.shape[1]
    step, apart = (2, 1) if interleaved else (1, pairs)
    for pair in range(pairs):
        at, cosine, sine = len(vector) - 2 * pairs + step * pair, cos_sin[0, pair], cos_sin[1, pair]
        x, y = vector[at], vector[at + apart]
        vector[at], vector[at + apart] = x * cosine - y * sine, y * cosine + x * sine


@kernel
def _attend(
    queue: TaskQueue,
    queries: Floats,
    cache: Floats,
    positions: Ints,
    req_indices: Ints,
    block_tables: Ints,
    latent_size: int,
    scale: float,
    mixed: Floats,
) -> None:
    """One task attends `_HEADS` heads of one row to its context, a span at a time, with a running softmax.

    queries: [rows, heads, query_size], of which only the rotary parts are read. mixed: [rows, heads, latent_size or
    more] has the absorbed plain parts, and gets the weighted means of the latents in their place.
    """
    arguments = queries, cache, positions, req_indices, block_tables, latent_size, np.float32(scale), mixed
    parallel_for(queue, _attend_heads, len(queries) * -(-queries.shape[1] // _HEADS), arguments)


@routine
def _attend_heads(
    task: int,
    queries: Floats,
    cache: Floats,
    positions: Ints,
    req_indices: Ints,
    block_tables: Ints,
    latent_size: int,
    scale: np.float32,
    mixed: Floats,
) -> None:
    row, group = divmod(task, -(-queries.shape[1] // _HEADS))
    own_queries, own = queries[row][group * _HEADS :][:_HEADS], mixed[row][group * _HEADS :][:_HEADS]
    heads, width, end = len(own), cache.shape[2], positions[row] + 1
    by_lane = np.zeros((width, _HEADS), np.float32)
    for head in range(heads):
        for i in range(latent_size):
            by_lane[i, head], own[head, i] = own[head, i], 0
        for i in range(1, width - latent_size + 1):
            by_lane[width - i, head] = own_queries[head, own_queries.shape[1] - i]

    span = _SPAN_BLOCKS * BLOCK_SIZE
    scores, weights = np.empty((span, _HEADS), np.float32), np.empty((heads, span), np.float32)
    peaks, totals = np.full(heads, -1e30, np.float32), np.zeros(heads, np.float32)
    table = block_tables[req_indices[row]][: -(-end // BLOCK_SIZE)]
    for first in range(0, end, span):
        blocks, count = table[first // BLOCK_SIZE :], min(end - first, span)
        _score(by_lane, cache, blocks, count, scores)
        for head in range(heads):
            own_weights = weights[head][:count]
            for key in range(count):
                own_weights[key] = scores[key, head]
            peak = max(peaks[head], maximum(own_weights))
            for key in range(count):
                own_weights[key] = exp((own_weights[key] - peak) * scale)
            decay = exp((peaks[head] - peak) * scale)
            peaks[head], totals[head] = peak, totals[head] * decay + total(own_weights)
            for i in range(latent_size):
                own[head, i] *= decay
        _add_weighted_latents(weights, cache, blocks, count, latent_size, own)
    for head in range(heads):
        norm = ONE / totals[head]
        for i in range(latent_size):
            own[head, i] *= norm


@inner
def _score(by_lane: Floats, cache: Floats, blocks: Ints, count: int, scores: Floats) -> None:
    """scores = entries @ by_lane, for the first `count` tokens of the blocks. Each tile prefetches the next block's."""
    for block in range(-(-count // BLOCK_SIZE)):
        stored = cache[blocks[block]][: count - block * BLOCK_SIZE]
        ahead = cache[blocks[min(block + 1, len(blocks) - 1)]]
        for top in range(0, len(stored), _EVEN_ROWS):
            tile = slice(top, top + _EVEN_ROWS)
            _multiply_queries(scores[block * BLOCK_SIZE + top :], stored[tile], by_lane, ahead[tile])


@inner
def _add_weighted_latents(weights: Floats, cache: Floats, blocks: Ints, count: int, size: int, sums: Floats) -> None:
    """sums += weights @ latents, over the first `count` tokens of the blocks. A latent has `size` numbers."""
    whole = size - size % PANEL
    for block in range(-(-count // BLOCK_SIZE)):
        first = block * BLOCK_SIZE
        stored = cache[blocks[block]][: count - first]  # what lies beyond may not even be finite
        for column in range(0, whole, PANEL):
            for top in range(0, len(sums), _EVEN_ROWS):
                tile = slice(top, top + _EVEN_ROWS)
                _add_latents(sums[tile, column:], weights[tile, first:], stored[:, column:])
        for column in range(whole, size):
            for head in range(len(sums)):
                for key in range(len(stored)):
                    sums[head, column] = multiply_add(
                        weights[head, first + key], stored[key, column], sums[head, column]
                    )
