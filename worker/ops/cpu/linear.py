"""Linear layers. Weights keep the checkpoint's precision, and are converted to fp32 as they are used.

While a thread multiplies one panel it fetches the next, so a step takes the longer of its reading and its arithmetic.
"""

import numpy as np
import torch
from torch import Tensor

from ..arrays import Floats, Ints
from ..lazy_matrix import LazyMatrix
from ..quantization import QuantizedWeight
from .encoding import Encoding
from .jit import inner, kernel, routine
from .packing import PackedMatrices, Panels
from .simd import PANEL, TILE_ROWS, dequantize, if_quantized, product
from .storage import Arena
from .thread_pool import TaskQueue, ThreadPool, parallel_for, thread_count

FEW_ROWS = TILE_ROWS // 3
"""Up to here, one panel gives too few sums to hide a multiply-add's latency, so two are multiplied at once."""

BAND_ROWS = 8 * TILE_ROWS
"""This many rows of input stay in the L2 cache while the weights stream past."""

_DEQUANTIZE_ONCE_TILES = 4  # with this many tiles, dequantizing a panel once beats doing so for each tile

_multiply_few_rows = product(PANEL, heights=range(1, FEW_ROWS + 1), memory_bound=True)
_multiply_only_tile = product(PANEL, heights=range(FEW_ROWS + 1, TILE_ROWS + 1), memory_bound=True)
_multiply_tile = product(PANEL, heights=range(TILE_ROWS // 2, TILE_ROWS + 1))


class PackedLinear:
    """A `Linear` whose weight is cut into panels of PANEL outputs, each of which is read from start to end."""

    def __init__(
        self,
        thread_pool: ThreadPool,
        arena: Arena,
        weight: Tensor | LazyMatrix | QuantizedWeight,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        """A weight that is not quantised is held in `dtype`."""
        self._thread_pool = thread_pool
        self._matrix = matrix = PackedMatrices(arena, 1, weight, bias is not None, dtype)
        matrix.put(0, weight, bias)
        self._panels, self._bias = matrix.panels[0], matrix.biases[0]

    def __call__(self, x: Tensor) -> Tensor:
        y, outputs = self.padded_product(x), self._matrix.outputs
        return y if outputs == self._matrix.padded_outputs else y[:, :outputs].contiguous()

    def padded_product(self, x: Tensor) -> Tensor:
        """The result, followed by the columns that fill the last panels."""
        y = torch.empty(x.shape[0], self._matrix.padded_outputs)
        self._thread_pool.run(_linear, x.numpy(), self._panels, self._matrix.encoding, self._bias, y.numpy())
        return y

    def embedding(self, indices: Tensor) -> Tensor:
        matrix = self._matrix
        y = torch.empty(len(indices), matrix.inputs)
        self._thread_pool.run(_embedding, indices.numpy(), self._panels, matrix.encoding, matrix.outputs, y.numpy())
        return y


@kernel
def _linear(queue: TaskQueue, x: Floats, panels: Panels, encoding: Encoding, bias: Floats, y: Floats) -> None:
    """y = x @ weight.T + bias. One task multiplies a band of rows by one panel or, if there are few rows, by two.

    x: [rows, inputs]. panels: [panels, bytes]. bias: [panels * PANEL], or empty. y: [rows, panels * PANEL].
    """
    if len(x) <= FEW_ROWS:
        threads = thread_count(queue)
        pairs = -(-len(panels) // (2 * threads))
        parallel_for(queue, _linear_pair, threads * pairs, (x, panels, encoding, bias, y, threads, pairs))
    else:
        bands = -(-len(x) // BAND_ROWS)
        parallel_for(queue, _linear_band, bands * len(panels), (x, panels, encoding, bias, y, bands))


@inner
def _linear_pair(
    task: int, x: Floats, panels: Panels, encoding: Encoding, bias: Floats, y: Floats, threads: int, pairs: int
) -> None:
    """Multiplies by the next panel of each half of a thread's share, so that the thread reads two unbroken streams.

    If a share has an odd number of panels, the last of its first half is multiplied alone.
    """
    share, pair = divmod(task, pairs)
    start, end = len(panels) * share // threads, len(panels) * (share + 1) // threads
    middle = (start + end + 1) // 2
    first, second = start + pair, middle + pair
    if second < end:
        following = panels[first + 1], panels[min(second + 1, end - 1)]
        multiply_pair(y, x, panels, first, second, encoding, following)
        add_bias(y, bias, second * PANEL, PANEL)
    elif first < middle:
        _multiply_few_rows(y[:, first * PANEL :], x, panels[first], None, encoding)
    if first < middle:
        add_bias(y, bias, first * PANEL, PANEL)


@routine
def _linear_band(task: int, x: Floats, panels: Panels, encoding: Encoding, bias: Floats, y: Floats, bands: int) -> None:
    band, panel = divmod(task, len(panels))
    tiles = -(-len(x) // TILE_ROWS)
    rows = slice(len(x) * (tiles * band // bands) // tiles, len(x) * (tiles * (band + 1) // bands) // tiles)
    multiply_band(y[rows, panel * PANEL :], x[rows], panels[panel], encoding, panels[(panel + 1) % len(panels)])
    add_bias(y[rows], bias, panel * PANEL, PANEL)


@inner
def multiply_pair(
    y: Floats, x: Floats, panels: Panels, first: int, second: int, encoding: Encoding, following: tuple[Panels, Panels]
) -> None:
    """Multiplies up to FEW_ROWS rows by two of the panels, into their columns of y, and prefetches the `following`."""
    targets = y[:, first * PANEL :], y[:, second * PANEL :]
    _multiply_few_rows(targets, x, (panels[first], panels[second]), following, encoding)


@routine
def multiply_band(y: Floats, x: Floats, panel: Panels, encoding: Encoding, following: Panels) -> None:
    """Multiplies more than FEW_ROWS rows by one panel, into y's first columns, and prefetches the `following` one."""
    if len(x) <= TILE_ROWS:
        _multiply_only_tile(y, x, panel, following, encoding)
    else:
        if_quantized(encoding, _multiply_quantized_tiles, _multiply_tiles)(y, x, panel, encoding, following)


@routine
def _multiply_quantized_tiles(y: Floats, x: Floats, panel: Panels, encoding: Encoding, following: Panels) -> None:
    if len(x) > (_DEQUANTIZE_ONCE_TILES - 1) * TILE_ROWS:
        _multiply_tiles(y, x, _dequantized(panel, encoding, x.shape[1]), None, following)
    else:
        _multiply_tiles(y, x, panel, encoding, following)


@inner
def _multiply_tiles(y: Floats, x: Floats, panel: Panels | Floats, encoding: Encoding | None, following: Panels) -> None:
    """Multiplies two or more tiles. They are of even heights, since a short tile cannot keep the multipliers busy."""
    tiles = -(-len(x) // TILE_ROWS)
    share = -(-len(following) // tiles)
    for tile in range(tiles):
        rows = slice(len(x) * tile // tiles, len(x) * (tile + 1) // tiles)
        _multiply_tile(y[rows], x[rows], panel, following[tile * share :][:share], encoding)


@inner
def add_bias(y: Floats, bias: Floats, first: int, columns: int) -> None:
    """Adds so many of the bias's numbers, from the `first` on, to the same columns of y. An empty bias adds nothing."""
    if len(bias):
        terms = bias[first : first + columns]
        for row in range(len(y)):
            sums = y[row][first:]
            for i in range(len(terms)):
                sums[i] += terms[i]


@kernel
def _embedding(queue: TaskQueue, indices: Ints, panels: Panels, encoding: Encoding, outputs: int, y: Floats) -> None:
    """One task copies one row of the weight, or zeros, into `y`. indices: [rows]. y: [rows, inputs]."""
    parallel_for(queue, _embed_row, len(y), (indices, panels, encoding, outputs, y))


@routine
def _embed_row(row: int, indices: Ints, panels: Panels, encoding: Encoding, outputs: int, y: Floats) -> None:
    if not 0 <= indices[row] < outputs:
        y[row] = 0
        return
    panel, column = divmod(indices[row], PANEL)
    weights = _dequantized(panels[panel], encoding, y.shape[1])
    for i in range(len(weights)):
        y[row, i] = weights[i, column]


@routine
def _dequantized(panel: Panels, encoding: Encoding, inputs: int) -> Floats:
    """A panel's weights in float32: [inputs, PANEL]."""
    weights = np.empty((inputs, PANEL), np.float32)
    dequantize(weights, panel, encoding)
    return weights
