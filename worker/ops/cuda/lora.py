"""Adapters on a GPU, as two launches whose grids depend only on the number of rows.

The first product's inputs are split by the matrix's shape alone, and the second adds the splits in order. So a row's
bits never depend on its batch. The kernels share the tensors of a `LoraBatch`, and:

    hidden: [SPLITS, rows, PARTS, max_rank], float32: each row's A @ x, over each split of the inputs
"""

import math
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import lora
from ..lora import LoraBatch, LoraShape
from .device import DeviceProperties
from .tiling import Launcher, Tiling, Tunable, tilings, uses_tensor_cores

_RANK_BLOCK, _OUTPUT_BLOCK, _ROWS = map(tl.constexpr, (lora.RANK_BLOCK, lora.OUTPUT_BLOCK, lora.TILE_ROWS))
_SLOT, _COUNT, _FIRST_ROW, _WIDTH = map(
    tl.constexpr, (lora.TILE_SLOT, lora.TILE_COUNT, lora.TILE_FIRST_ROW, lora.TILE_WIDTH)
)

_LEAST_SHARE, _MAX_SPLITS = 512, 8  # a lone adapter has few tiles, so its inputs are split to fill more of the card
_VARYING = ["first_part", "slots", "rows", "max_rank"]


class CudaLora:
    """A `Lora` on Triton's kernels."""

    def __init__(
        self,
        shape: LoraShape,
        device: torch.device,
        dtype: torch.dtype,
        properties: DeviceProperties,
        launcher: Launcher,
    ) -> None:
        self._shape, self._launcher = shape, launcher
        self._bounds = torch.tensor(list(accumulate(shape.outputs, initial=0)), dtype=torch.int32).to(device)
        self._share = _LEAST_SHARE * triton.cdiv(shape.inputs, _LEAST_SHARE * _MAX_SPLITS)
        self._splits = 1 if shape.is_lookup else triton.cdiv(shape.inputs, self._share)
        if uses_tensor_cores(dtype, properties):
            depths = tilings("DEPTH", (128, 2, 3), (256, 4, 2), (128, 4, 4), (64, 2, 4))
            widths = tilings("COLUMNS", (128, 4, 1), (256, 4, 1), (256, 8, 1), (64, 2, 1))
        else:
            depths, widths = tilings("DEPTH", (32, 4, 2)), tilings("COLUMNS", (64, 4, 1))
        name = f"{shape.inputs} to {'+'.join(map(str, shape.outputs))}"
        self._shrink = Tunable(f"lora shrink {name}", shrink, depths, ["inputs"])
        self._expand = Tunable(f"lora expand {name}", expand, widths, ["inputs"])

    def __call__(self, y: Tensor, x: Tensor, batch: LoraBatch, first_part: int) -> None:
        (inputs, outputs, is_lookup), splits = self._shape, self._splits
        tiles, parts, rows = len(batch.tiles), len(outputs), len(y)
        hidden = y.new_empty(splits, rows, parts, batch.max_rank, dtype=torch.float32)
        slots = batch.factors, batch.factors.stride(0), batch.places, len(batch.factors), first_part
        shared = *slots, batch.tiles, rows, inputs, batch.max_rank, parts
        if is_lookup:
            look_up[tiles, parts](hidden, x, *shared)
        else:
            self._launcher(
                self._shrink, lambda _: (tiles, parts, splits), (hidden,), x, x.stride(0), self._share, *shared
            )

        def grid(tiling: Tiling) -> tuple[int, int, int]:
            return tiles, parts, triton.cdiv(max(outputs), tiling["COLUMNS"])

        self._launcher(
            self._expand, grid, (y,), y.stride(0), hidden, self._bounds, *shared, splits, math.gcd(*outputs, 16)
        )


@triton.jit
def _find_work(
    factors: tl.tensor,
    slot_size: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    first_part: tl.tensor,
    tiles: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a program whose first two ids are a tile and a part: the rows, which of them are real, A, and its blocks."""
    tile = tiles + tl.program_id(0) * _WIDTH
    slot, count = tl.load(tile + _SLOT), tl.load(tile + _COUNT)
    place = places + 2 * ((first_part + tl.program_id(1)) * slots + slot)
    a = factors + slot.to(tl.int64) * slot_size + tl.load(place).to(tl.int64) * _RANK_BLOCK
    row = tl.load(tile + _FIRST_ROW + tl.arange(0, _ROWS)).to(tl.int64)
    return row, tl.arange(0, _ROWS) < count, a, tl.where(count > 0, tl.load(place + 1), 0)


@triton.jit
def _hidden_at(
    split: tl.tensor, row: tl.tensor, block: tl.tensor, rows: tl.tensor, max_rank: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Where one block of the rank lies in `hidden`, for this program's part: [_ROWS, _RANK_BLOCK]."""
    first = ((split * rows + row) * PARTS + tl.program_id(1)) * (max_rank // _RANK_BLOCK) + block
    return first[:, None] * _RANK_BLOCK + tl.arange(0, _RANK_BLOCK)[None, :]


@triton.jit(do_not_specialize=_VARYING)
def shrink(
    hidden: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    share: tl.tensor,
    factors: tl.tensor,
    slot_size: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    first_part: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    max_rank: tl.tensor,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program multiplies one tile by one part's A, over one `share` of the inputs. x: [rows, inputs]."""
    row, is_real, a, blocks = _find_work(factors, slot_size, places, slots, first_part, tiles)
    start = tl.program_id(2) * share
    stop = tl.minimum(start + share, inputs)
    for block in range(blocks):
        sums = tl.zeros([_ROWS, _RANK_BLOCK], tl.float32)
        for first in range(start, stop, DEPTH):
            column = first + tl.arange(0, DEPTH)
            is_input = column < inputs
            left = tl.load(x + row[:, None] * x_stride + column[None, :], is_real[:, None] & is_input[None, :], other=0)
            at = (block * inputs + column)[:, None] * _RANK_BLOCK + tl.arange(0, _RANK_BLOCK)[None, :]
            sums = tl.dot(left, tl.load(a + at, is_input[:, None], other=0), sums, input_precision="ieee")
        tl.store(hidden + _hidden_at(tl.program_id(2), row, block, rows, max_rank, PARTS), sums, is_real[:, None])


@triton.jit(do_not_specialize=_VARYING)
def look_up(
    hidden: tl.tensor,
    indices: tl.tensor,
    factors: tl.tensor,
    slot_size: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    first_part: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    max_rank: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """One program copies a column of one part's A for each row of one tile. indices: [rows]."""
    row, is_real, a, blocks = _find_work(factors, slot_size, places, slots, first_part, tiles)
    index = tl.load(indices + row, is_real, other=-1)
    is_held = (index >= 0) & (index < inputs)
    for block in range(blocks):
        at = (block * inputs + index)[:, None] * _RANK_BLOCK + tl.arange(0, _RANK_BLOCK)[None, :]
        column = tl.load(a + at, is_held[:, None], other=0)
        tl.store(hidden + _hidden_at(0, row, block, rows, max_rank, PARTS), column, is_real[:, None])


@triton.jit(do_not_specialize=_VARYING)
def expand(
    y: tl.tensor,
    y_stride: tl.tensor,
    hidden: tl.tensor,
    bounds: tl.tensor,
    factors: tl.tensor,
    slot_size: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    first_part: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    max_rank: tl.tensor,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program adds one tile's terms to COLUMNS outputs of one part.

    y: [rows, outputs]. bounds: [PARTS + 1], where the parts lie in it, at multiples of ALIGNMENT.
    """
    row, is_real, a, blocks = _find_work(factors, slot_size, places, slots, first_part, tiles)
    start = tl.load(bounds + tl.program_id(1)) // ALIGNMENT * ALIGNMENT  # which tells the compiler so
    outputs = tl.load(bounds + tl.program_id(1) + 1) // ALIGNMENT * ALIGNMENT - start
    if blocks > 0 and tl.program_id(2) * COLUMNS < outputs:
        rank, column = blocks * _RANK_BLOCK, tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        b = a + rank * inputs + column // _OUTPUT_BLOCK * _OUTPUT_BLOCK * rank + column % _OUTPUT_BLOCK
        is_output = (column < outputs)[None, :]
        terms = tl.zeros([_ROWS, COLUMNS], tl.float32)
        for block in range(blocks):
            sums = tl.zeros([_ROWS, _RANK_BLOCK], tl.float32)
            for split in tl.static_range(SPLITS):
                sums += tl.load(
                    hidden + _hidden_at(split, row, block, rows, max_rank, PARTS), is_real[:, None], other=0
                )
            at = (block * _RANK_BLOCK + tl.arange(0, _RANK_BLOCK)) * _OUTPUT_BLOCK
            right = tl.load(b[None, :] + at[:, None], is_output, other=0)
            terms = tl.dot(sums.to(right.dtype), right, terms, input_precision="ieee")
        target, is_own = y + row[:, None] * y_stride + start + column[None, :], is_real[:, None] & is_output
        tl.store(target, tl.load(target, is_own).to(tl.float32) + terms, is_own)
