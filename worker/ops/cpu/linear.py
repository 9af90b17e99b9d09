"""Linear layers. Weights keep the checkpoint's precision, and are widened to fp32 in registers as they are used."""

from typing import Any

import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from .jit import Floats, kernel, routine
from .simd import PANEL, TILE_ROWS, product
from .team import Board, Team, spread

_BAND_ROWS = 8 * TILE_ROWS  # this many rows of input stay in the L2 cache while the weights stream past
_VIEWED_AS = {torch.float32: torch.float32, torch.float16: torch.int16, torch.bfloat16: torch.uint32}

_multiply_panel = product(PANEL)


class PackedMatrix:
    """A weight cut into panels of outputs, each of which is read from start to end: [panels, inputs, PANEL]."""

    def __init__(self, team: Team, weight: Tensor, bias: Tensor | None) -> None:
        self._team = team
        self._outputs, inputs = weight.shape
        self._bias = None if bias is None else bias.float()
        panels = F.pad(weight, (0, 0, 0, -self._outputs % PANEL)).view(-1, PANEL, inputs)
        columns = torch.arange(PANEL)
        # Two bfloat16s share a word, and are told apart with one shift and one mask.
        order = columns.view(2, -1).T.flatten() if weight.dtype == torch.bfloat16 else columns
        self._place_of = order.argsort()
        self._panels = panels[:, order].transpose(1, 2).contiguous()
        self._words = self._panels.view(_VIEWED_AS[weight.dtype]).numpy()

    def __call__(self, x: Tensor) -> Tensor:
        padded = len(self._words) * PANEL
        y = torch.empty(x.shape[0], padded)
        self._team.run(_linear, x.numpy(), self._words, y.numpy())
        if padded != self._outputs:
            y = y[:, : self._outputs].contiguous()
        return y if self._bias is None else y.add_(self._bias)

    def lookup(self, indices: Tensor) -> Tensor:
        return self._panels[indices // PANEL, :, self._place_of[indices % PANEL]].float().contiguous()


@kernel
def _linear(board: Board, x: Floats, panels: npt.NDArray[Any], y: Floats) -> None:
    for top in range(0, len(x), _BAND_ROWS):
        spread(board, _multiply_band, len(panels), (x[top : top + _BAND_ROWS], panels, y[top : top + _BAND_ROWS]))


@routine
def _multiply_band(panel: int, x: Floats, panels: npt.NDArray[Any], y: Floats) -> None:
    tiles = -(-len(x) // TILE_ROWS)
    for tile in range(tiles):  # of even heights, since a short tile cannot keep the multipliers busy
        top, bottom = len(x) * tile // tiles, len(x) * (tile + 1) // tiles
        _multiply_panel(y[top:bottom, panel * PANEL :], x[top:bottom], panels[panel])
