"""Cuts a matrix's grid of scales down to the part that one rank holds, with no rounding."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....protocol.errors import SetupError
from ...ops.quantization import GROUP, Element, QuantizedWeight
from ..tensor_parallel import Split
from .matrix import StoredMatrix


class Block(NamedTuple):
    """The outputs and the inputs that share a scale in a checkpoint. None is all of them."""

    outputs: int | None
    inputs: int | None

    @classmethod
    def of_group(cls, group_size: int) -> "Block":
        """The block for a config's `group_size`: that many inputs of one output, or all its inputs for -1."""
        return cls(1, None if group_size == -1 else group_size)

    def grid(self, matrix: StoredMatrix) -> tuple[int, int]:
        """How many blocks the whole matrix has along each axis."""
        outputs, inputs = matrix.shape
        return -(-outputs // (self.outputs or outputs)), -(-inputs // (self.inputs or inputs))

    def unsupported(self) -> str | None:
        if any(size is not None and size < 1 for size in self):
            return f"blocks of {self.outputs} by {self.inputs}"
        if self.inputs and self.inputs % GROUP:
            return f"groups of {self.inputs} inputs (not a multiple of {GROUP})"
        return None


def read_scales(matrix: StoredMatrix, name: str, block: Block, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """Reads a matrix's scales as [blocks of outputs, blocks of inputs]. They may be stored as a vector or a scalar."""
    grid, stored = block.grid(matrix), matrix.stored_shape(name)
    is_squeezed = grid[1] == 1 and len(stored) < 2 and math.prod(stored) == grid[0]
    return matrix.read(name, stored if is_squeezed else grid, dtypes).reshape(grid)


def held_weight(
    matrix: StoredMatrix,
    element: Element,
    values: Tensor,
    scales: Tensor,
    block: Block,
    zero_points: Tensor | None = None,
) -> QuantizedWeight:
    """Makes this rank's weight from its own `values`, and from the whole matrix's `scales` and `zero_points`.

    Where the rank's part begins inside a block, the blocks are made smaller and their scales repeated.
    """
    rows, columns = matrix.rows, matrix.columns
    height, width = block.outputs or matrix.outputs.size, block.inputs or matrix.inputs.size
    held_height = math.gcd(height, rows.start) if element == "fp8" and block.inputs else 1
    in_one_block = columns.start // width == (columns.stop - 1) // width
    held_width = len(columns) if in_one_block else math.gcd(width, columns.start)
    splits_a_byte = element == "int4" and (columns.start % 2 or columns.stop % 2)
    if splits_a_byte or (not in_one_block and held_width % GROUP):
        raise SetupError(
            f"A rank would hold the inputs {columns.start} to {columns.stop} of {matrix.module}, and its quantised "
            f"weights can be divided only at multiples of {GROUP}. Choose another --tensor-parallel."
        )

    def held(grid: Tensor) -> Tensor:
        return _blocks(_blocks(grid, 0, height, rows, held_height), 1, width, columns, held_width).contiguous()

    held_zero_points = None if zero_points is None else held(zero_points)
    return QuantizedWeight(element, values.contiguous(), held(scales), (held_height, held_width), held_zero_points)


def held_inputs(matrix: StoredMatrix, weight: QuantizedWeight) -> QuantizedWeight:
    """Cuts a weight that has been read with all its columns down to the held ones."""
    per_byte, columns = weight.shape[1] // weight.values.shape[1], matrix.columns
    values = weight.values[:, columns.start // per_byte : columns.stop // per_byte]
    matrix = matrix._replace(outputs=Split.whole(weight.shape[0]))
    held = held_weight(matrix, weight.element, values, weight.scales, Block(*weight.block), weight.zero_points)
    return held._replace(fp8_activations=weight.fp8_activations)


def with_block_height(weight: QuantizedWeight, height: int) -> QuantizedWeight:
    """The same matrix in blocks of fewer outputs. Only fp8 has blocks of several, and it has no zero points."""
    scales = _blocks(weight.scales, 0, weight.block[0], range(weight.shape[0]), height)
    return weight._replace(scales=scales, block=(height, weight.block[1]))


def _blocks(grid: Tensor, dim: int, size: int, held: range, held_size: int) -> Tensor:
    """Along one axis of a grid of blocks of `size`: the entry for each block of `held_size` in `held`."""
    if size == held_size and held.start % size == 0:
        return grid.narrow(dim, held.start // size, -(-len(held) // size))
    return grid.index_select(dim, torch.arange(held.start, held.stop, held_size, device=grid.device) // size)
