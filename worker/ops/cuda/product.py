"""The tile of a matrix product that linear layers, routers and experts share, for weights in any format.

An output is one sum over the inputs, in order, so a row's bits do not depend on the rows beside it. The weights are the
left operand. That way 16 rows are enough for Hopper's wide instruction, and packed weights are widened in registers.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantization import QuantizedWeight
from .device import DeviceProperties
from .fp8 import round_rows, widen
from .matrix_spec import MatrixSpec
from .tiling import Tiling, tilings, unspilled, uses_tensor_cores

ROW_CLASSES = 16, 64, 512, 4096
"""A product is tuned at each of these numbers of rows, and takes the tiling of the first that holds its own."""

MAX_DEPTH = 256
"""Every tiling's depth divides this."""

_FP8_DEPTH = 128  # Hopper adds up FP8 products with few bits, so they move to a float32 sum this often
_BLOCK_STAGES = tl.constexpr(4)

# For each class. A default has 64 columns or more, so that all use the same instruction.
_TILINGS = [
    [(16, 64, 128, 4, 4), (16, 64, 256, 4, 4), (16, 32, 256, 4, 3), (16, 128, 128, 8, 4)],
    [(64, 64, 64, 4, 5), (32, 64, 128, 4, 4), (16, 64, 128, 4, 4), (64, 128, 128, 8, 3)],
    [(64, 128, 64, 8, 4), (32, 128, 64, 4, 4), (128, 128, 64, 8, 4)],
    [(128, 128, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 128, 8, 4)],
]
_SMALL_TILINGS = [[(16, 32, 32, 4, 2)], *3 * [[(32, 32, 32, 4, 2)]]]


class Matrices(NamedTuple):
    """A kernel's argument: one matrix, or several that lie one after another. The tensors are a `QuantizedWeight`'s."""

    numbers: Tensor  # its `values`, a name that Triton's tuples keep for themselves
    scales: Tensor | None
    zero_points: Tensor | None
    bias: Tensor | None
    outputs: int
    inputs: int
    stride: int  # of a row of `numbers`
    ELEMENT: Any  # this and the rest are `tl.constexpr`, or None
    BLOCK_OUTPUTS: Any
    BLOCK_INPUTS: Any  # None if a scale covers all of them
    UNIT: Any  # a power of two: each run of this many inputs has one scale


class Product:
    """The host's side of `multiply_tile` for one weight, or for those of a layer's experts."""

    def __init__(self, spec: MatrixSpec, tensors: list[Tensor | None], properties: DeviceProperties) -> None:
        """`tensors` are as `tensors_of` lists them, and are on the device."""
        self.spec, self._properties = spec, properties
        values, scales, zero_points, bias = tensors
        assert values is not None
        if spec.element == "fp8" and not properties.converts_fp8:
            values = values.view(torch.uint8)
        block_inputs = spec.block[1] if spec.element and spec.block[1] < spec.inputs else None
        constants = spec.element, spec.block[0], block_inputs, math.gcd(block_inputs or 0, MAX_DEPTH)
        sizes = spec.outputs, spec.inputs, values.shape[-1]
        self.matrices = Matrices(
            values, scales, zero_points, bias, *sizes, *(each and tl.constexpr(each) for each in constants)
        )

    def tilings(self, dtype: torch.dtype, reproducible: bool) -> list[list[Tiling]]:
        """The tilings for each of the `ROW_CLASSES`, if the product is computed in `dtype`."""
        fast = uses_tensor_cores(dtype, self._properties)
        table = [tilings("ROWS COLUMNS DEPTH", *choices) for choices in (_TILINGS if fast else _SMALL_TILINGS)]
        table = list(map(unspilled, table)) if fast else table
        if self.spec.fp8_activations:
            depth = {"DEPTH": min(_FP8_DEPTH, self.matrices.UNIT.value)}
            return [_distinct([tiling | depth for tiling in choices]) for choices in table]
        if reproducible:  # the defaults get one depth, so that they all add in the same order
            return [_distinct([choices[0] | {"DEPTH": table[-1][0]["DEPTH"]}, *choices]) for choices in table]
        return table

    def operand(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The inputs as `multiply_tile` takes them, and their scales if they are rounded to FP8."""
        x = x.contiguous()
        return round_rows(x, self.spec.block[1]) if self.spec.fp8_activations else (x, None)


def tensors_of(weight: Tensor | QuantizedWeight, bias: Tensor | None) -> list[Tensor | None]:
    """The first four fields of `Matrices`."""
    if isinstance(weight, Tensor):
        return [weight, None, None, bias]
    return [weight.values, weight.scales, weight.zero_points, bias]


def row_class(rows: int) -> int:
    """Which of the `ROW_CLASSES` a product of so many rows belongs to."""
    return sum(rows > most for most in ROW_CLASSES[:-1])


def _distinct(choices: list[Tiling]) -> list[Tiling]:
    return [tiling for at, tiling in enumerate(choices) if tiling not in choices[:at]]


@triton.jit
def place_in_bands(row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """This program's tile of rows and of columns.

    A band of eight tiles of rows goes across the weight together, which keeps both in the L2 cache.
    """
    band, within = tl.program_id(0) // (8 * column_tiles), tl.program_id(0) % (8 * column_tiles)
    height = tl.minimum(row_tiles - 8 * band, 8)
    return 8 * band + within % height, within // height


@triton.jit
def multiply_tile(
    weight: tl.tuple,
    matrix: tl.tensor,
    output: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    x_rows: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Multiplies these outputs of one of `weight`'s matrices by these rows of x, over the inputs from start to stop.

    weight: `Matrices`. x: [x_rows, inputs]. x_scales: [blocks of inputs, x_rows], if x is in FP8. A negative row counts
    as zeros. The bias goes with the first input. -> [outputs, rows], in float32
    """
    PER_BYTE: tl.constexpr = 2 if weight.ELEMENT == "int4" or weight.ELEMENT == "mxfp4" else 1
    stacked = (matrix.to(tl.int64) * weight.outputs + output)[:, None]
    at, place, is_row = tl.arange(0, DEPTH)[:, None], tl.arange(0, DEPTH // PER_BYTE)[None, :], row[None, :] >= 0
    lefts, rights = weight.numbers + stacked * weight.stride + place, x + row[None, :].to(tl.int64) * weight.inputs + at
    sums = tl.full([output.shape[0], row.shape[0]], 0, tl.float32)
    # Scales are too narrow for the compiler to fetch ahead, so each step loads those of the next.
    upcoming = _load_scales(weight, matrix, output, start, DEPTH)
    HAS_BLOCKS: tl.constexpr = x_scales is not None and weight.BLOCK_INPUTS is not None
    # Only a loop with stages of its own has x's scales fetched ahead too.
    for first in tl.range(start, stop, DEPTH, num_stages=_BLOCK_STAGES if HAS_BLOCKS else None):
        scales = upcoming
        upcoming = _load_scales(weight, matrix, output, first + DEPTH, DEPTH)
        skipped = tl.multiple_of(first // PER_BYTE, DEPTH // PER_BYTE)
        left = tl.load(lefts + skipped, place < weight.stride - skipped, other=0.0)
        right = tl.load(rights + skipped * PER_BYTE, is_row & (at < weight.inputs - skipped * PER_BYTE), other=0.0)
        if HAS_BLOCKS:
            x_scale = tl.load(x_scales + first // weight.BLOCK_INPUTS * x_rows + row[None, :], is_row, other=0)
            sums = tl.fma(tl.dot(left, right), scales[0].to(tl.float32) * x_scale, sums)
        elif x_scales is not None:
            sums = tl.dot(left, right, sums, max_num_imprecise_acc=DEPTH)
        elif weight.ELEMENT is None:
            sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
        else:
            sums = tl.dot(_dequantize(left, scales, weight.ELEMENT, right.dtype), right, sums, input_precision="ieee")
    if x_scales is not None and not HAS_BLOCKS:
        sums *= upcoming[0].to(tl.float32) * tl.load(x_scales + row[None, :], is_row, other=0)
    if weight.bias is not None:
        sums += tl.where(start == 0, tl.load(weight.bias + stacked).to(tl.float32), 0)
    return sums


@triton.jit
def _load_scales(
    weight: tl.tuple, matrix: tl.tensor, output: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr
) -> tl.tuple:
    """The weights' scales and zero points for DEPTH inputs from `first`: both [outputs, units]"""
    UNITS: tl.constexpr = (DEPTH + weight.UNIT - 1) // weight.UNIT
    scale, zero_point = tl.full([1, 1], 1, tl.float32), tl.full([output.shape[0], UNITS], 8, tl.uint8)
    if weight.scales is not None:
        blocks, block = 1, tl.full([1, UNITS], 0, tl.int32)
        if weight.BLOCK_INPUTS is not None:
            blocks = tl.cdiv(weight.inputs, weight.BLOCK_INPUTS)
            block = tl.minimum((first + tl.arange(0, UNITS)[None, :] * weight.UNIT) // weight.BLOCK_INPUTS, blocks - 1)
        stacked = matrix.to(tl.int64) * tl.cdiv(weight.outputs, weight.BLOCK_OUTPUTS) + output // weight.BLOCK_OUTPUTS
        scale = tl.load(weight.scales + stacked[:, None] * blocks + block)
        if weight.zero_points is not None:
            zero_point = tl.load(weight.zero_points + stacked[:, None] * blocks + block)
    return scale, zero_point


@triton.jit
def _dequantize(values: tl.tensor, scales: tl.tuple, ELEMENT: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """A tile of weights in TYPE."""
    HALF: tl.constexpr = tl.float16 if tl.float32 == TYPE else TYPE  # in which four bits are unpacked
    if ELEMENT == "int4":
        # OFFSET has the bits of the float whose last place is 1, so a code in its low bits is added to it.
        OFFSET: tl.constexpr = (HALF.exponent_bias + HALF.fp_mantissa_width) << HALF.fp_mantissa_width
        # The grid has no third axis. Given a mask that it knew, the compiler would take each pair apart again.
        mask = 0xF000F + tl.program_id(2).to(tl.uint32)
        numbers = _halves(values.to(tl.uint32) * 0x1001 & mask | OFFSET * 0x10001, HALF)
        numbers -= _spread((scales[1].to(tl.uint16) | OFFSET).to(HALF, bitcast=True), numbers.shape[1])
        weights = numbers.to(TYPE) * _spread(scales[0].to(tl.float32).to(TYPE), numbers.shape[1])
    elif ELEMENT == "mxfp4":
        # With its exponent in the low bits of HALF's, a code reads as 2 ** (1 - bias) of what it stands for.
        codes = values.to(tl.uint32) * 0x1001
        numbers = _halves((codes & 0x70007) << HALF.fp_mantissa_width - 1 | (codes & 0x80008) << 12, HALF)
        numbers *= tl.full([], 2.0 ** (HALF.exponent_bias - 1), tl.float32).to(HALF)
        scale = (scales[0].to(tl.uint32) << 23).to(tl.float32, bitcast=True)
        weights = numbers.to(TYPE) * _spread(scale.to(TYPE), numbers.shape[1])
    else:
        weights = (widen(values, tl.float32) * _spread(scales[0].to(tl.float32), values.shape[1])).to(TYPE)
    return weights


@triton.jit
def _halves(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Reads each 32 bits as two floats. A byte times 0x1001 has its two codes in the low bits of such a pair.

    Making floats out of bits, two at a time, takes far fewer instructions than casting each.
    """
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def _spread(by_unit: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """[outputs, units] -> [outputs, DEPTH]"""
    repeated = tl.broadcast_to(by_unit[:, :, None], by_unit.shape[0], by_unit.shape[1], DEPTH // by_unit.shape[1])
    return tl.reshape(repeated, by_unit.shape[0], DEPTH)
