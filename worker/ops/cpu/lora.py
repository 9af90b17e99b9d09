"""Adapters on a CPU. Each sum is one chain of multiply-adds, so a row's bits do not depend on the rest of its tile."""

from itertools import accumulate

import numpy as np
from torch import Tensor

from ..arrays import Floats, Ints
from ..lora import OUTPUT_BLOCK, RANK_BLOCK, TILE_COUNT, TILE_FIRST_ROW, TILE_SLOT, LoraBatch, LoraShape
from .jit import inner, kernel, routine
from .simd import PANEL, TILE_ROWS, product
from .thread_pool import TaskQueue, ThreadPool, parallel_for

_BAND_COLUMNS = 8 * OUTPUT_BLOCK  # of a tile's terms, which stay in the L1 cache until they are added
_AHEAD = 1024  # how many numbers before their use the factors are prefetched

_multiply_a, _multiply_b = product(RANK_BLOCK), product(PANEL)


class CpuLora:
    """A `Lora` that takes a tile through both products in one task, so a matrix costs a step one `parallel_for`."""

    def __init__(self, thread_pool: ThreadPool, shape: LoraShape) -> None:
        self._thread_pool, self._inputs = thread_pool, shape.inputs
        self._kernel = _add_lookups if shape.is_lookup else _add_products
        self._bounds = np.array(list(accumulate(shape.outputs, initial=0)), np.int32)

    def __call__(self, y: Tensor, x: Tensor, batch: LoraBatch, first_part: int) -> None:
        slots = batch.factors.numpy(), batch.places.numpy()[first_part:]
        self._thread_pool.run(
            self._kernel, y.numpy(), x.numpy(), *slots, batch.tiles.numpy(), self._bounds, self._inputs
        )


@kernel
def _add_products(
    queue: TaskQueue, y: Floats, x: Floats, factors: Floats, places: Ints, tiles: Ints, bounds: Ints, inputs: int
) -> None:
    """One task adds one part's terms to the rows of one tile. bounds: [parts + 1], where the parts lie in `y`."""
    parallel_for(queue, _add_product, len(tiles) * (len(bounds) - 1), (y, x, factors, places, tiles, bounds, inputs))


@kernel
def _add_lookups(
    queue: TaskQueue, y: Floats, x: Ints, factors: Floats, places: Ints, tiles: Ints, bounds: Ints, inputs: int
) -> None:
    """The same, where `x` has an index for each row."""
    parallel_for(queue, _add_lookup, len(tiles) * (len(bounds) - 1), (y, x, factors, places, tiles, bounds, inputs))


@routine
def _add_product(
    task: int, y: Floats, x: Floats, factors: Floats, places: Ints, tiles: Ints, bounds: Ints, inputs: int
) -> None:
    rows, numbers, rank, columns = _work(task, factors, places, tiles, bounds)
    if len(rows) and rank:
        _expand(y, columns[0], columns[1], _shrink(x, rows, numbers, rank), rows, numbers[rank * inputs :])


@routine
def _add_lookup(
    task: int, y: Floats, x: Ints, factors: Floats, places: Ints, tiles: Ints, bounds: Ints, inputs: int
) -> None:
    rows, numbers, rank, columns = _work(task, factors, places, tiles, bounds)
    if len(rows) and rank:
        hidden = np.zeros((len(rows), rank), np.float32)
        for place, row in enumerate(rows):
            for i in range(rank if 0 <= x[row] < inputs else 0):
                hidden[place, i] = numbers[(i // RANK_BLOCK * inputs + x[row]) * RANK_BLOCK + i % RANK_BLOCK]
        _expand(y, columns[0], columns[1], hidden, rows, numbers[rank * inputs :])


@routine
def _work(task: int, factors: Floats, places: Ints, tiles: Ints, bounds: Ints) -> tuple[Ints, Floats, int, Ints]:
    """A task's rows, its slot's numbers from its part on, the part's rank, and the bounds from the part's on."""
    tile, part = divmod(task, len(bounds) - 1)
    slot, rows = tiles[tile, TILE_SLOT], tiles[tile][TILE_FIRST_ROW:][: tiles[tile, TILE_COUNT]]
    return rows, factors[slot][RANK_BLOCK * places[part, slot, 0] :], RANK_BLOCK * places[part, slot, 1], bounds[part:]


@routine
def _shrink(x: Floats, rows: Ints, a: Floats, rank: int) -> Floats:
    """x[rows] @ A.T"""
    inputs, pieces = x.shape[1], -(-len(rows) // TILE_ROWS)
    gathered, hidden = np.empty((len(rows), inputs), np.float32), np.empty((len(rows), rank), np.float32)
    for place, row in enumerate(rows):
        source, target = x[row], gathered[place]
        for i in range(inputs):
            target[i] = source[i]
    for first in range(0, rank, RANK_BLOCK):
        numbers, size = a[first * inputs :], inputs * RANK_BLOCK
        block = numbers[:size].reshape(inputs, RANK_BLOCK)
        for piece in range(pieces):
            own = slice(len(rows) * piece // pieces, len(rows) * (piece + 1) // pieces)
            _multiply_a(hidden[own, first:], gathered[own], block, numbers[_AHEAD:][:size])
    return hidden


@routine
def _expand(y: Floats, start: int, stop: int, hidden: Floats, rows: Ints, b: Floats) -> None:
    """y[rows, start:stop] += hidden @ B.T"""
    rank, outputs = hidden.shape[1], stop - start
    blocks = b[: (outputs + -outputs % OUTPUT_BLOCK) * rank].reshape(-1, rank, OUTPUT_BLOCK)
    terms = np.empty((len(rows), _BAND_COLUMNS), np.float32)
    for first in range(0, outputs, _BAND_COLUMNS):
        width = min(outputs - first, _BAND_COLUMNS)
        _multiply_band(terms, width, hidden, blocks[first // OUTPUT_BLOCK :], b[first * rank + _AHEAD :])
        _add_rows(y, start + first, width, terms, rows)


@inner
def _multiply_band(terms: Floats, width: int, hidden: Floats, blocks: Floats, ahead: Floats) -> None:
    """Computes the first `width` columns of `terms`, from the leading `blocks` of B."""
    rank, pieces = hidden.shape[1], -(-len(hidden) // TILE_ROWS)
    for first in range(0, width, PANEL):
        panel = blocks[first // OUTPUT_BLOCK, :, first % OUTPUT_BLOCK :]
        for piece in range(pieces):
            own = slice(len(hidden) * piece // pieces, len(hidden) * (piece + 1) // pieces)
            _multiply_b(terms[own, first:], hidden[own], panel, ahead[first * rank :][: PANEL * rank])


@inner
def _add_rows(y: Floats, start: int, width: int, terms: Floats, rows: Ints) -> None:
    for place in range(len(rows)):
        sums, own_terms = y[rows[place]][start:], terms[place]
        for i in range(width):
            sums[i] += own_terms[i]
