"""Linear layers. Weights keep the checkpoint's precision, or int8, and are converted to fp32 as they are used.

While a thread multiplies one panel it fetches the next, so a step takes the longer of its reading and its arithmetic.
"""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ..arrays import Floats, Ints
from .jit import inner, kernel, routine
from .packing import pack
from .simd import IS_AMD, PANEL, TILE_ROWS, dequantize, product
from .storage import Arena
from .thread_pool import TaskQueue, ThreadPool, parallel_for, thread_count

_Panels: TypeAlias = npt.NDArray[Any]

_FEW_ROWS = TILE_ROWS // 3  # up to here, one panel gives too few sums to hide a multiply-add's latency
_BAND_TILES = 8  # this many tiles of input stay in the L2 cache while the weights stream past
_DEQUANTIZE_ONCE_TILES = 4  # with this many tiles, dequantizing a panel once beats doing so for each tile
_VIEWED_AS = {torch.float16: torch.int16, torch.bfloat16: torch.uint32}

_multiply_panel = product(PANEL)
_multiply_panels = product(PANEL, most_rows=_FEW_ROWS)
_multiply_one_row = product(PANEL, most_rows=1)


class PackedLinear:
    """A `Linear` whose weight is cut into panels of PANEL outputs, each of which is read from start to end."""

    def __init__(
        self, thread_pool: ThreadPool, arena: Arena, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self._thread_pool = thread_pool
        self._outputs, self._inputs = weight.shape
        self._bias = None if bias is None else bias.float()
        self._panels = pack(weight, dtype, arena).view(_VIEWED_AS.get(dtype, dtype)).numpy()

    def __call__(self, x: Tensor) -> Tensor:
        padded = len(self._panels) * PANEL
        y = torch.empty(x.shape[0], padded)
        self._thread_pool.run(_linear, x.numpy(), self._panels, y.numpy())
        if padded != self._outputs:
            y = y[:, : self._outputs].contiguous()
        return y if self._bias is None else y.add_(self._bias)

    def embedding(self, indices: Tensor) -> Tensor:
        y = torch.empty(len(indices), self._inputs)
        self._thread_pool.run(_embedding, indices.numpy(), self._panels, y.numpy())
        return y


@kernel
def _linear(queue: TaskQueue, x: Floats, panels: _Panels, y: Floats) -> None:
    """y = x @ weight.T. One task multiplies a band of rows by one panel or, if there are few rows, by two.

    x: [rows, inputs]. panels: as `pack` gives them. y: [rows, panels * PANEL].
    """
    if len(x) <= _FEW_ROWS:
        threads = thread_count(queue)
        parallel_for(queue, _multiply_pair, threads * _pairs_per_thread(panels, threads), (x, panels, y, threads))
    else:
        tiles = -(-len(x) // TILE_ROWS)
        bands = -(-tiles // _BAND_TILES)
        parallel_for(queue, _multiply_band, bands * len(panels), (x, panels, y, tiles, bands))


@routine
def _multiply_pair(task: int, x: Floats, panels: _Panels, y: Floats, threads: int) -> None:
    """Multiplies by the next two panels of a thread's share, or by its odd last one, so that the shares are even."""
    share, pair = divmod(task, _pairs_per_thread(panels, threads))
    first, end = len(panels) * share // threads + 2 * pair, len(panels) * (share + 1) // threads
    columns = y[:, first * PANEL :]
    if first + 1 == end:
        _multiply_panel(columns, x, panels[first], panels[:0])
    elif first < end:
        both = panels[first], panels[first + 1]
        # With next to no arithmetic, Intel's own prefetcher is 7% quicker than ours. With any more it is slower.
        if len(x) == 1 and panels.itemsize > 1 and not IS_AMD:
            _multiply_one_row(columns, x, both)
        else:
            _multiply_panels(columns, x, both, panels[first + 2 : min(first + 4, end)])


@inner
def _pairs_per_thread(panels: _Panels, threads: int) -> int:
    return -(-len(panels) // (2 * threads))


@routine
def _multiply_band(task: int, x: Floats, panels: _Panels, y: Floats, tiles: int, bands: int) -> None:
    band, panel = divmod(task, len(panels))
    own_tiles = tiles * band // bands, tiles * (band + 1) // bands
    columns, following = y[:, panel * PANEL :], panels[(panel + 1) % len(panels)]
    if panels.itemsize == 1 and tiles >= _DEQUANTIZE_ONCE_TILES:
        _multiply_tiles(columns, x, _dequantized(panels[panel], x.shape[1]), following, own_tiles, tiles)
    else:
        _multiply_tiles(columns, x, panels[panel], following, own_tiles, tiles)


@inner
def _multiply_tiles(y: Floats, x: Floats, panel: _Panels, following: _Panels, own: tuple[int, int], tiles: int) -> None:
    """Multiplies the `own` range of x's `tiles` by one panel, and prefetches the `following` panel meanwhile.

    The tiles are of even heights, since a short tile cannot keep the multipliers busy.
    """
    first, end = own
    share = -(-len(following) // (end - first))
    for tile in range(first, end):
        rows = slice(len(x) * tile // tiles, len(x) * (tile + 1) // tiles)
        _multiply_panel(y[rows], x[rows], panel, following[(tile - first) * share :][:share])


@kernel
def _embedding(queue: TaskQueue, indices: Ints, panels: _Panels, y: Floats) -> None:
    """One task copies one row of the weight, or zeros, into `y`. indices: [rows]. y: [rows, inputs]."""
    parallel_for(queue, _embed_row, len(y), (indices, panels, y))


@routine
def _embed_row(row: int, indices: Ints, panels: _Panels, y: Floats) -> None:
    panel, column = divmod(indices[row], PANEL)
    if not 0 <= panel < len(panels):
        y[row] = 0
        return
    weights = _dequantized(panels[panel], y.shape[1])
    for i in range(len(weights)):
        y[row, i] = weights[i, column]


@routine
def _dequantized(panel: _Panels, inputs: int) -> Floats:
    """A panel's weights in float32: [inputs, PANEL]."""
    weights = np.empty((inputs, PANEL), np.float32)
    dequantize(weights, panel)
    return weights
