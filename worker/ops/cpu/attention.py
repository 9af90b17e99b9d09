"""Paged attention on the CPU, in fp32. A query's result has the same bits whichever tile it falls in."""

import numpy as np
import torch
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from .. import AttentionMetadata, AttentionShape
from .arithmetic import ONE, exponentiate, total
from .jit import Floats, Ints, inner, kernel, routine
from .simd import PANEL, TILE_ROWS, product
from .thread_pool import TaskQueue, ThreadPool, spread

_BLOCKS_AHEAD = 2  # are being fetched, since the hardware cannot tell where the next block lies

_multiply_keys = product(BLOCK_SIZE)
_add_values = product(PANEL, accumulate=True)


class CpuAttention:
    """A block's keys are stored transposed, so that both halves of attention are the linear layers' product."""

    def __init__(self, team: ThreadPool, shape: AttentionShape, blocks: int) -> None:
        self._team = team
        layers, self._heads, kv_heads, self._head_size = shape
        group = self._heads // kv_heads
        self.tile_tokens = max(2 * TILE_ROWS // group, 1)
        # Untouched pages take no memory, so the pool grows as it is used.
        keys = torch.empty(layers, kv_heads, blocks, self._head_size, BLOCK_SIZE)
        values = torch.empty(layers, kv_heads, blocks, BLOCK_SIZE, -(-self._head_size // PANEL) * PANEL)
        self.keys = keys.permute(0, 2, 1, 4, 3)
        self.values = values.transpose(1, 2)[..., : self._head_size]
        self._keys, self._values = list(keys.numpy()), list(values.numpy())

    def rotate_and_store(self, layer: int, qkv: Tensor, rotations: Tensor, batch: AttentionMetadata) -> None:
        heads = qkv.numpy().reshape(qkv.shape[0], -1, self._head_size)
        places = batch.positions.numpy(), batch.blocks.numpy()
        self._team.run(_rotate_and_store, heads, rotations.numpy(), *places, self._keys[layer], self._values[layer])

    def attend(self, layer: int, qkv: Tensor, batch: AttentionMetadata, window: int) -> Tensor:
        rows = qkv.shape[0]
        heads = qkv.numpy().reshape(rows, -1, self._head_size)
        out = torch.empty(rows, self._heads * self._head_size)
        places = batch.positions.numpy(), batch.slots.numpy(), batch.tables.numpy()
        results = out.numpy().reshape(rows, self._heads, self._head_size)
        self._team.run(
            _attend, heads, self._keys[layer], self._values[layer], *places, self.tile_tokens, window, results
        )
        return out


@kernel
def _rotate_and_store(
    board: TaskQueue, heads: Floats, rotations: Floats, positions: Ints, blocks: Ints, keys: Floats, values: Floats
) -> None:
    spread(board, _rotate_and_store_row, len(heads), (heads, rotations, positions, blocks, keys, values))


@routine
def _rotate_and_store_row(
    row: int, heads: Floats, rotations: Floats, positions: Ints, blocks: Ints, keys: Floats, values: Floats
) -> None:
    kv_heads, size = len(keys), heads.shape[2]
    first_value = heads.shape[1] - kv_heads
    position, block = positions[row], blocks[row]
    for head in range(first_value):
        _rotate(heads[row, head], rotations[position, 0], rotations[position, 1])
    for head in range(kv_heads):
        for i in range(size):
            keys[head, block, i, position % BLOCK_SIZE] = heads[row, first_value - kv_heads + head, i]
        _scale(heads[row, first_value + head], ONE, values[head, block, position % BLOCK_SIZE, :size])


@routine
def _rotate(head: Floats, cosines: Floats, sines: Floats) -> None:
    xs, ys = head[: len(sines)], head[len(sines) :]
    for i in range(len(sines)):
        xs[i], ys[i] = xs[i] * cosines[i] - ys[i] * sines[i], ys[i] * cosines[i] + xs[i] * sines[i]


@routine
def _scale(source: Floats, factor: np.float32, target: Floats) -> None:
    for i in range(len(target)):
        target[i] = source[i] * factor


@kernel
def _attend(
    board: TaskQueue,
    heads: Floats,
    keys: Floats,
    values: Floats,
    positions: Ints,
    slots: Ints,
    tables: Ints,
    tile_tokens: int,
    window: int,
    out: Floats,
) -> None:
    arguments = heads, keys, values, positions, slots, tables, tile_tokens, window, out
    spread(board, _attend_head, len(heads) * len(keys), arguments)


@routine
def _attend_head(
    task: int,
    heads: Floats,
    keys: Floats,
    values: Floats,
    positions: Ints,
    slots: Ints,
    tables: Ints,
    tile_tokens: int,
    window: int,
    out: Floats,
) -> None:
    """A row that starts a tile does all of it. Tiles are found here, so that a replayed step can have any."""
    head, first = divmod(task, len(heads))
    if _continues(first, positions, slots, tile_tokens):
        return
    end = first + 1
    while end < len(heads) and _continues(end, positions, slots, tile_tokens):
        end += 1
    group = out.shape[1] // len(keys)
    rows, queries = slice(first, end), slice(head * group, (head + 1) * group)
    table, start = tables[slots[first]], positions[first]
    _attend_tile(heads[rows, queries], keys[head], values[head], table, start, window, out[rows, queries])


@routine
def _continues(row: int, positions: Ints, slots: Ints, tile_tokens: int) -> bool:
    return bool(row % tile_tokens and slots[row] == slots[row - 1] and positions[row] == positions[row - 1] + 1)


@routine
def _attend_tile(
    queries: Floats, keys: Floats, values: Floats, table: Ints, start: int, window: int, out: Floats
) -> None:
    """Consecutive tokens from `start`, and the heads that share one KV head. queries, out: [tokens, group, size]"""
    tokens, group, size = queries.shape
    rows, end = tokens * group, start + tokens
    first_block = max(start + 1 - window, 0) // BLOCK_SIZE
    blocks = table[first_block : -(-end // BLOCK_SIZE)]
    start, end = start - first_block * BLOCK_SIZE, end - first_block * BLOCK_SIZE
    flat = np.empty((rows, size), np.float32)
    for row in range(rows):
        _scale(queries[row // group, row % group], ONE, flat[row])
    width = (len(blocks) | 1) * BLOCK_SIZE  # an odd number of cache lines, so that the rows do not evict each other
    scores = np.empty((rows, width), np.float32)
    _score(flat, keys, values, blocks, scores)

    norms = np.empty(rows, np.float32)
    for row in range(rows):
        high = start + row // group + 1
        low = max(high - window, 0)
        exponentiate(scores[row, low:high], np.float32(size**-0.5))
        norms[row] = ONE / total(scores[row, low:high])
        scores[row, :low] = 0  # a term of zero leaves a sum's bits as they are
        scores[row, high:end] = 0

    sums = np.zeros((rows, values.shape[2]), np.float32)
    _mix(scores, values, blocks, end, sums)
    for row in range(rows):
        _scale(sums[row], norms[row], out[row // group, row % group])


@inner
def _score(queries: Floats, keys: Floats, values: Floats, blocks: Ints, scores: Floats) -> None:
    for block in range(len(blocks)):
        later = block + _BLOCKS_AHEAD
        ahead = keys[blocks[later]] if later < len(blocks) else values[blocks[later % len(blocks)]]
        for top in range(0, len(queries), TILE_ROWS):
            band = slice(top, top + TILE_ROWS)
            _multiply_keys(scores[band, block * BLOCK_SIZE :], queries[band], keys[blocks[block]], ahead)


@inner
def _mix(scores: Floats, values: Floats, blocks: Ints, end: int, sums: Floats) -> None:
    panels = sums.shape[1] // PANEL
    for block in range(len(blocks)):
        stored = values[blocks[block], : end - block * BLOCK_SIZE]  # what lies beyond may not even be finite
        ahead = values[blocks[min(block + _BLOCKS_AHEAD, len(blocks) - 1)]].reshape(panels, BLOCK_SIZE * PANEL)
        for top in range(0, len(sums), TILE_ROWS):
            band = slice(top, top + TILE_ROWS)
            weights = scores[band, block * BLOCK_SIZE :]
            for panel in range(panels):
                _add_values(sums[band, panel * PANEL :], weights, stored[:, panel * PANEL :], ahead[panel])
