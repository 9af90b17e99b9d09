"""Linear layers. Weights keep the checkpoint's precision, or int8, and are widened to fp32 as they are used.

While a thread multiplies one panel it fetches the next, so a step takes the longer of its reading and its arithmetic.
"""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .jit import Floats, Ints, inner, kernel, routine
from .packing import pack
from .simd import PANEL, TILE_ROWS, product, widen
from .storage import Arena
from .thread_pool import TaskQueue, ThreadPool, spread

_Panels: TypeAlias = npt.NDArray[Any]

_FEW_ROWS = TILE_ROWS // 3  # their sums over one panel are too few to hide the time that a multiply-add takes
_BAND_TILES = 8  # this many tiles of input stay in the L2 cache while the weights stream past
_WIDEN_ONCE_TILES = 4  # from here on, int8 is better widened into the cache than in each tile's registers
_VIEWED_AS = {torch.float16: torch.int16, torch.bfloat16: torch.uint32}

_multiply_panel = product(PANEL)
_multiply_panels = product(PANEL, most_rows=_FEW_ROWS)


class PackedMatrix:
    """A weight cut into panels of outputs, each of which is read from start to end."""

    def __init__(self, team: ThreadPool, arena: Arena, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._team = team
        self._outputs, self._inputs = weight.shape
        self._bias = None if bias is None else bias.float()
        self._panels = pack(weight, dtype, arena).view(_VIEWED_AS.get(dtype, dtype)).numpy()

    def __call__(self, x: Tensor) -> Tensor:
        padded = len(self._panels) * PANEL
        y = torch.empty(x.shape[0], padded)
        self._team.run(_linear, x.numpy(), self._panels, y.numpy())
        if padded != self._outputs:
            y = y[:, : self._outputs].contiguous()
        return y if self._bias is None else y.add_(self._bias)

    def lookup(self, indices: Tensor) -> Tensor:
        y = torch.empty(len(indices), self._inputs)
        self._team.run(_lookup, indices.numpy(), self._panels, y.numpy())
        return y


@kernel
def _linear(board: TaskQueue, x: Floats, panels: _Panels, y: Floats) -> None:
    if len(x) <= _FEW_ROWS:
        spread(board, _multiply_pair, len(panels) // 2, (x, panels, y))
    else:
        tiles = -(-len(x) // TILE_ROWS)
        bands = -(-tiles // _BAND_TILES)
        spread(board, _multiply_band, bands * len(panels), (x, panels, y, tiles, bands))


@routine
def _multiply_pair(pair: int, x: Floats, panels: _Panels, y: Floats) -> None:
    first = 2 * pair
    _multiply_panels(y[:, first * PANEL :], x, (panels[first], panels[first + 1]), panels[first + 2 : first + 4])


@routine
def _multiply_band(task: int, x: Floats, panels: _Panels, y: Floats, tiles: int, bands: int) -> None:
    band, panel = divmod(task, len(panels))
    own_tiles = tiles * band // bands, tiles * (band + 1) // bands
    columns, following = y[:, panel * PANEL :], panels[(panel + 1) % len(panels)]
    if panels.itemsize == 1 and tiles >= _WIDEN_ONCE_TILES:
        _multiply_tiles(columns, x, _widened(panels[panel], x.shape[1]), following, own_tiles, tiles)
    else:
        _multiply_tiles(columns, x, panels[panel], following, own_tiles, tiles)


@inner
def _multiply_tiles(y: Floats, x: Floats, panel: _Panels, following: _Panels, own: tuple[int, int], tiles: int) -> None:
    """The tiles are of even heights, since a short one cannot keep the multipliers busy."""
    first, end = own
    share = -(-len(following) // (end - first))
    for tile in range(first, end):
        rows = slice(len(x) * tile // tiles, len(x) * (tile + 1) // tiles)
        _multiply_panel(y[rows], x[rows], panel, following[(tile - first) * share :][:share])


@kernel
def _lookup(board: TaskQueue, indices: Ints, panels: _Panels, y: Floats) -> None:
    spread(board, _look_up_row, len(y), (indices, panels, y))


@routine
def _look_up_row(row: int, indices: Ints, panels: _Panels, y: Floats) -> None:
    panel, column = divmod(indices[row], PANEL)
    if not 0 <= panel < len(panels):
        y[row] = 0
        return
    weights = _widened(panels[panel], y.shape[1])
    for i in range(len(weights)):
        y[row, i] = weights[i, column]


@routine
def _widened(panel: _Panels, inputs: int) -> Floats:
    weights = np.empty((inputs, PANEL), np.float32)
    widen(weights, panel)
    return weights
