"""Adapters on a CPU. Each sum is one chain of multiply-adds, so a row's bits do not depend on the rest of its tile.

A step of many adapters is bound by reading them. So they are held as float24, which is off by at most 2 ** -16 of a
number. Sixteen bits would show in the logits.
"""

from itertools import accumulate

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ..arrays import Floats, Ints
from ..lora import OUTPUT_BLOCK, RANK_BLOCK, TILE_COUNT, TILE_FIRST_ROW, TILE_SLOT, LoraBatch, LoraShape
from .encoding import FLOAT24_RUN, Encoding
from .jit import inner, kernel, routine
from .packing import Panels
from .simd import PANEL, TILE_ROWS, product
from .thread_pool import TaskQueue, ThreadPool, parallel_for

NUMBER_BYTES = 3

_ENCODING = Encoding("float24")
_BAND_COLUMNS = 8 * OUTPUT_BLOCK  # so many columns of a tile's terms stay in the L1 cache until they are added
_AHEAD_BYTES = 4096  # the factors are prefetched this far before their use
_A_ROWS, _B_ROWS = min(TILE_ROWS, 8), min(TILE_ROWS * PANEL // OUTPUT_BLOCK, 8)  # rows multiplied at once

_multiply_a = product(RANK_BLOCK, heights=range(1, _A_ROWS + 1))
_multiply_b = product(OUTPUT_BLOCK, heights=range(1, _B_ROWS + 1))
_multiply_one_hot = product(RANK_BLOCK, heights=range(1, 2))


def encode_factors(numbers: Tensor) -> Tensor:
    """Rounds float32 to float24, as bytes."""
    encoded = np.empty(NUMBER_BYTES * len(numbers), np.uint8)
    _encode(numbers.view(torch.int32).numpy(), encoded.view(np.uint16), encoded)
    return torch.from_numpy(encoded)


@kernel
def _encode(words: Ints, pairs: npt.NDArray[np.uint16], encoded: Panels) -> None:
    """`pairs` is a view of `encoded` as 16-bit numbers."""
    for first in range(0, len(words), FLOAT24_RUN):
        start = NUMBER_BYTES * first
        run, high, low = words[first:], pairs[start // 2 :], encoded[start + 2 * FLOAT24_RUN :]
        for i in range(FLOAT24_RUN):
            rounded = run[i] + 0x80
            high[i], low[i] = rounded >> 16, rounded >> 8


class CpuLora:
    """A `Lora` that takes a tile through both products in one task, so a matrix costs a step one `parallel_for`."""

    def __init__(self, thread_pool: ThreadPool, shape: LoraShape) -> None:
        self._thread_pool, self._shape = thread_pool, shape
        self._bounds = np.array(list(accumulate(shape.outputs, initial=0)), np.int32)

    def __call__(self, y: Tensor, x: Tensor, batch: LoraBatch, first_part: int) -> None:
        slots = batch.factors.numpy(), _ENCODING, batch.places.numpy()[first_part:]
        arguments = y.numpy(), x.numpy(), *slots, batch.tiles.numpy(), self._bounds
        if self._shape.is_lookup:
            self._thread_pool.run(_add_lookups, *arguments, self._shape.inputs)
        else:
            self._thread_pool.run(_add_products, *arguments)


@kernel
def _add_products(
    queue: TaskQueue, y: Floats, x: Floats, factors: Panels, encoding: Encoding, places: Ints, tiles: Ints, bounds: Ints
) -> None:
    """One task adds one part's terms to the rows of one tile. bounds: [parts + 1], where the parts lie in `y`."""
    parallel_for(queue, _add_product, len(tiles) * (len(bounds) - 1), (y, x, factors, encoding, places, tiles, bounds))


@kernel
def _add_lookups(
    queue: TaskQueue,
    y: Floats,
    x: Ints,
    factors: Panels,
    encoding: Encoding,
    places: Ints,
    tiles: Ints,
    bounds: Ints,
    inputs: int,
) -> None:
    """As `_add_products`, for an embedding: `x` has a token for each row."""
    arguments = y, x, factors, encoding, places, tiles, bounds, inputs
    parallel_for(queue, _add_lookup, len(tiles) * (len(bounds) - 1), arguments)


@routine
def _add_product(
    task: int, y: Floats, x: Floats, factors: Panels, encoding: Encoding, places: Ints, tiles: Ints, bounds: Ints
) -> None:
    rows, a, rank, columns = _task_inputs(task, factors, places, tiles, bounds)
    if len(rows) and rank:
        gathered, hidden = np.empty((len(rows), x.shape[1]), np.float32), np.empty((len(rows), rank), np.float32)
        _shrink(hidden, gathered, x, rows, a, encoding)
        terms = np.empty((len(rows), _BAND_COLUMNS), np.float32)
        _expand(y, columns, terms, hidden, rows, a[NUMBER_BYTES * rank * x.shape[1] :], encoding)


@routine
def _add_lookup(
    task: int,
    y: Floats,
    x: Ints,
    factors: Panels,
    encoding: Encoding,
    places: Ints,
    tiles: Ints,
    bounds: Ints,
    inputs: int,
) -> None:
    rows, a, rank, columns = _task_inputs(task, factors, places, tiles, bounds)
    if len(rows) and rank:
        hidden, one = np.zeros((len(rows), rank), np.float32), np.ones((1, 1), np.float32)
        for place, row in enumerate(rows):
            for first in range(0, rank if 0 <= x[row] < inputs else 0, RANK_BLOCK):
                own = a[NUMBER_BYTES * (first * inputs + x[row] * RANK_BLOCK) :]
                _multiply_one_hot(hidden[place:, first:], one, own, None, encoding)
        terms = np.empty((len(rows), _BAND_COLUMNS), np.float32)
        _expand(y, columns, terms, hidden, rows, a[NUMBER_BYTES * rank * inputs :], encoding)


@routine
def _task_inputs(task: int, factors: Panels, places: Ints, tiles: Ints, bounds: Ints) -> tuple[Ints, Panels, int, Ints]:
    """A task's rows, its slot's bytes from its part on, the part's rank, and the part's two bounds."""
    tile, part = divmod(task, len(bounds) - 1)
    slot, rows = tiles[tile, TILE_SLOT], tiles[tile][TILE_FIRST_ROW:][: tiles[tile, TILE_COUNT]]
    start, rank = RANK_BLOCK * places[part, slot, 0], RANK_BLOCK * places[part, slot, 1]
    return rows, factors[slot][NUMBER_BYTES * start :], rank, bounds[part : part + 2]


@inner
def _shrink(hidden: Floats, gathered: Floats, x: Floats, rows: Ints, a: Panels, encoding: Encoding) -> None:
    """hidden = x[rows] @ A.T"""
    inputs = x.shape[1]
    for place in range(len(rows)):
        source, target = x[rows[place]], gathered[place]
        for i in range(inputs):
            target[i] = source[i]
    for first in range(0, hidden.shape[1], RANK_BLOCK):
        block = a[NUMBER_BYTES * first * inputs :]
        ahead = block[_AHEAD_BYTES:][: NUMBER_BYTES * RANK_BLOCK * inputs]
        for row in range(0, len(rows), _A_ROWS):
            _multiply_a(hidden[row:, first:], gathered[row : row + _A_ROWS], block, ahead, encoding)


@inner
def _expand(y: Floats, columns: Ints, terms: Floats, hidden: Floats, rows: Ints, b: Panels, encoding: Encoding) -> None:
    """y[rows, columns[0] : columns[1]] += hidden @ B.T"""
    column_bytes, outputs = NUMBER_BYTES * hidden.shape[1], columns[1] - columns[0]
    for band in range(0, outputs, _BAND_COLUMNS):
        width = min(outputs - band, _BAND_COLUMNS)
        for first in range(0, width, OUTPUT_BLOCK):
            block = b[(band + first) * column_bytes :]
            ahead = block[_AHEAD_BYTES:][: OUTPUT_BLOCK * column_bytes]
            for row in range(0, len(rows), _B_ROWS):
                _multiply_b(terms[row:, first:], hidden[row : row + _B_ROWS], block, ahead, encoding)
        for place in range(len(rows)):
            sums, own_terms = y[rows[place]][columns[0] + band :], terms[place]
            for i in range(width):
                sums[i] += own_terms[i]
