"""Our own matrix product, for int8 weights and for `--reproducible`.

Each output is one sum over the inputs, in order and never split, so a row's bits do not depend on the rows beside it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..plain.linear import Int8Linear, PlainLinear
from ..quantization import GROUP
from .device import DeviceProperties
from .tiling import Launcher, Tiling, Tunable, tilings, uses_tensor_cores

ROW_CLASSES = 64, 512, 4096
"""A product is tuned at each of these numbers of rows, and takes the tiling of the first that holds its own."""

# For each class. A default has 64 rows or more and one depth, so that all use the same instruction in the same order.
_PLAIN_TILINGS = [
    [(64, 32, 64, 4, 6), (64, 32, 256, 4, 3), (16, 32, 256, 4, 4), (64, 64, 128, 4, 4)],
    [(64, 128, 64, 4, 4), (64, 64, 128, 4, 3), (128, 128, 64, 8, 4)],
    [(128, 128, 64, 8, 3), (128, 256, 64, 8, 3), (128, 256, 64, 8, 4)],
]
_INT8_TILINGS = [
    [(64, 32, GROUP, 4, 6), (16, 32, GROUP, 4, 6), (16, 64, GROUP, 4, 8)],
    [(64, 64, GROUP, 4, 4), (64, 128, GROUP, 4, 4)],
    [(64, 64, GROUP, 4, 4), (128, 128, GROUP, 8, 4)],
]
_SMALL_TILINGS = [[(16, 32, GROUP, 4, 2)], [(32, 32, GROUP, 4, 2)], [(32, 32, GROUP, 4, 2)]]


class TiledLinear:
    """A `Linear` that multiplies by the weight of a plain one with `_multiply`."""

    def __init__(
        self, plain: PlainLinear | Int8Linear, dtype: torch.dtype, properties: DeviceProperties, launcher: Launcher
    ) -> None:
        self._weight, self._bias, self._launcher = plain.weight.flatten(1), plain.bias, launcher
        self._scales = plain.scales if isinstance(plain, Int8Linear) else None
        self.embedding = plain.embedding
        table = _PLAIN_TILINGS if self._scales is None else _INT8_TILINGS
        name = "product {} x {}".format(*self._weight.shape)
        self._tunables = [
            Tunable(f"{name} at {rows} rows", _multiply, tilings("ROWS COLUMNS DEPTH", *choices), _KEY)
            for rows, choices in zip(
                ROW_CLASSES, table if uses_tensor_cores(dtype, properties) else _SMALL_TILINGS, strict=True
            )
        ]
        self._compiled = False

    def __call__(self, x: Tensor) -> Tensor:
        if not self._compiled:  # a product of no rows runs nothing, but compiles its kernel, so no later step has to
            for tunable in self._tunables:
                self._multiply(tunable, x[:0])
            self._compiled = True
        y = self._multiply(self._tunables[sum(x.shape[0] > rows for rows in ROW_CLASSES[:-1])], x.contiguous())
        return y if self._bias is None else y.add_(self._bias)

    def _multiply(self, tunable: Tunable, x: Tensor) -> Tensor:
        (rows, inputs), (outputs, stride) = x.shape, self._weight.shape
        y = x.new_empty(rows, outputs)

        def grid(tiling: Tiling) -> tuple[int]:
            return (triton.cdiv(rows, tiling["ROWS"]) * triton.cdiv(outputs, tiling["COLUMNS"]),)

        self._launcher(tunable, grid, (y,), x, self._weight, self._scales, rows, outputs, inputs, stride)
        return y


_KEY = ["rows", "outputs", "inputs"]


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    y: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program computes a [ROWS, COLUMNS] tile of y = x @ weight.T.

    y: [rows, outputs]. x: [rows, inputs]. weight: [outputs, stride]. scales: [outputs, stride / DEPTH], for an int8
    weight. Its values are whole numbers, which any type holds exactly, so a scale is applied after their product.
    """
    # A band of eight tiles of rows goes across the weight together, which keeps both in the L2 cache.
    band_tiles = 8 * tl.cdiv(outputs, COLUMNS)
    band, within = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(rows, ROWS) - 8 * band, 8)
    row = (8 * band + within % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    output = (within // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(0, inputs, DEPTH):
        at = start + tl.arange(0, DEPTH)
        left = tl.load(x + row * inputs + at[None, :], (row < rows) & (at[None, :] < inputs), other=0)
        right = tl.load(weight + output * stride + at[:, None], (output < outputs) & (at[:, None] < stride), other=0)
        if scales is None:
            sums = tl.dot(left, right, sums, input_precision="ieee")
        else:
            scale = tl.load(scales + output * (stride // DEPTH) + start // DEPTH, output < outputs).to(tl.float32)
            sums = tl.fma(tl.dot(left, right.to(left.dtype), input_precision="ieee"), scale, sums)
    tl.store(y + row * outputs + output, sums, (row < rows) & (output < outputs))
