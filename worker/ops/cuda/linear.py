"""Linear layers on our own product: for quantised weights, and for all under `--reproducible`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..plain.linear import PlainLinear, QuantizedLinear
from .device import DeviceProperties
from .matrix_spec import MatrixSpec
from .product import MAX_DEPTH, ROW_CLASSES, Product, multiply_tile, place_in_bands, row_class, tensors_of
from .tiling import Launcher, Tiling, Tunable

_SPLIT_CLASSES = 2  # in these first few, a narrow weight has too few tiles to fill the card
_PROGRAMS_PER_SM = 2  # its inputs are split until there are about this many
_MAX_SPLITS = 8
_SUMS_PER_PROGRAM = 512


class TiledLinear:
    """A `Linear` that multiplies by the weight of a plain one with `multiply_tile`."""

    def __init__(
        self,
        plain: PlainLinear | QuantizedLinear,
        dtype: torch.dtype,
        properties: DeviceProperties,
        reproducible: bool,
        launcher: Launcher,
    ) -> None:
        spec = MatrixSpec.of(plain.weight, plain.bias)
        self._product, self._launcher = Product(spec, tensors_of(plain.weight, plain.bias), properties), launcher
        self.embedding = plain.embedding
        self._tunables = [
            Tunable(f"product {spec} at {rows} rows", multiply, choices, ["rows"])
            for rows, choices in zip(ROW_CLASSES, self._product.tilings(dtype, reproducible), strict=True)
        ]
        tiles = triton.cdiv(spec.outputs, self._tunables[0].tilings[0]["COLUMNS"])
        splits = 1 if reproducible else min(triton.cdiv(_PROGRAMS_PER_SM * properties.num_sms, tiles), _MAX_SPLITS)
        self._shares = [share_of(spec.inputs, splits if at < _SPLIT_CLASSES else 1) for at in range(len(ROW_CLASSES))]
        self._compiled = False

    def __call__(self, x: Tensor) -> Tensor:
        if not self._compiled:  # a product of no rows runs nothing, but compiles its kernels, so no later step has to
            for each in range(len(ROW_CLASSES)):
                self._multiply(each, x[:0])
            self._compiled = True
        return self._multiply(row_class(x.shape[0]), x)

    def _multiply(self, row_class: int, x: Tensor) -> Tensor:
        tunable, share = self._tunables[row_class], self._shares[row_class]
        y = x.new_empty(x.shape[0], self._product.spec.outputs)
        splits = triton.cdiv(x.shape[1], share)
        parts = y[None] if splits == 1 else y.new_empty(splits, *y.shape, dtype=torch.float32)
        launch_product(self._launcher, tunable, self._product, x, parts, share)
        if splits > 1:
            grid = y.shape[0], triton.cdiv(y.shape[1], _SUMS_PER_PROGRAM)
            _add_parts[grid](y, parts, y.shape[1], splits, _SUMS_PER_PROGRAM)
        return y


def share_of(inputs: int, splits: int) -> int:
    """How many inputs each program takes, if they are split about so many ways."""
    return -(-inputs // (splits * MAX_DEPTH)) * MAX_DEPTH


def launch_product(
    launcher: Launcher, tunable: Tunable, product: Product, x: Tensor, parts: Tensor, share: int
) -> None:
    """Writes the product over each `share` of the inputs to parts: [splits, rows, outputs]."""
    splits, rows, outputs = parts.shape

    def grid(tiling: Tiling) -> tuple[int, int]:
        return triton.cdiv(rows, tiling["ROWS"]) * triton.cdiv(outputs, tiling["COLUMNS"]), splits

    launcher(tunable, grid, (parts,), *product.operand(x), product.matrices, rows, share)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    parts: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    weight: tl.tuple,
    rows: tl.tensor,
    share: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program computes a [ROWS, COLUMNS] tile of x @ weight.T, over one `share` of the inputs.

    parts: [splits, rows, outputs]. The next three are as in `multiply_tile`.
    """
    row_tile, column_tile = place_in_bands(tl.cdiv(rows, ROWS), tl.cdiv(weight.outputs, COLUMNS))
    row, output = row_tile * ROWS + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    start = tl.program_id(1) * share
    stop = tl.minimum(start + share, weight.inputs)
    held_output, held_row = tl.minimum(output, weight.outputs - 1), tl.where(row < rows, row, -1)
    sums = multiply_tile(weight, tl.full([], 0, tl.int32), held_output, x, x_scales, rows, held_row, start, stop, DEPTH)
    at = (tl.program_id(1) * rows + row).to(tl.int64)[None, :] * weight.outputs + output[:, None]
    tl.store(parts + at, sums, (row < rows)[None, :] & (output < weight.outputs)[:, None])


@triton.jit
def _add_parts(y: tl.tensor, parts: tl.tensor, width: tl.tensor, SPLITS: tl.constexpr, LANES: tl.constexpr) -> None:
    """One program adds up LANES columns of a row. y: [rows, width]. parts: [SPLITS, rows, width]."""
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = sum_parts(parts, column, width, SPLITS)
    tl.store(y + tl.program_id(0) * width + column, total, column < width)


@triton.jit
def sum_parts(parts: tl.tensor, column: tl.tensor, width: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """The sum, in order, of these columns of parts: [SPLITS, rows, width], in a grid whose first axis is the rows."""
    total = tl.full(column.shape, 0, tl.float32)
    for split in tl.static_range(SPLITS):
        row = split * tl.num_programs(0) + tl.program_id(0)
        total += tl.load(parts + row.to(tl.int64) * width + column, column < width, other=0)
    return total
