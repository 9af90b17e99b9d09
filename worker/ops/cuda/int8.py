"""Linear layers with int8 weights, which are dequantized to the activations' type a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantization import GROUP, quantize

_PIECE_OUTPUTS = 1024  # quantised at a time, to bound the copies in float32
_TILE_OUTPUTS = 32
_FEW_ROWS, _MANY_ROWS = 16, 64  # in a tile: decoding is bound by memory, and prompts by arithmetic


class Int8Linear:
    """A `Linear` that holds its weight as `quantize` rounds it."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        (self._outputs, self._inputs), self._dtype = weight.shape, dtype
        self._bias = None if bias is None else bias.to(device, dtype)
        groups = -(-self._inputs // GROUP)
        self._values = torch.empty(self._outputs, groups, GROUP, dtype=torch.int8, device=device)
        self._scales = torch.empty(self._outputs, groups, dtype=torch.bfloat16, device=device)
        for first in range(0, self._outputs, _PIECE_OUTPUTS):
            piece = slice(first, first + _PIECE_OUTPUTS)
            self._values[piece], self._scales[piece] = quantize(weight[piece].to(device))

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        y = x.new_empty(rows, self._outputs)
        chosen = _FEW_ROWS if rows <= 2 * _FEW_ROWS else _MANY_ROWS
        for height in (_FEW_ROWS, _MANY_ROWS):  # an empty grid runs nothing, but the first step compiles both
            grid = -(-rows // height) if height == chosen else 0, -(-self._outputs // _TILE_OUTPUTS)
            shape = self._inputs, self._outputs, GROUP, height, _TILE_OUTPUTS
            _multiply[grid](x.contiguous(), self._values, self._scales, y, rows, *shape)
        return y if self._bias is None else y.add_(self._bias)

    def embedding(self, indices: Tensor) -> Tensor:
        held = indices.clamp(0, self._outputs - 1)
        scales = self._scales[held].float() * (held == indices)[:, None]
        return (self._values[held] * scales[:, :, None]).flatten(1)[:, : self._inputs].to(self._dtype).contiguous()


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program computes a [HEIGHT, WIDTH] tile of y = x @ weight.T.

    x: [rows, INPUTS]. values: [OUTPUTS, groups, GROUP]. scales: [OUTPUTS, groups]. y: [rows, OUTPUTS].
    A group's values are whole numbers, which any type holds exactly, so its scale is applied after their product.
    """
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    output = tl.program_id(1).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    first_group, member = tl.minimum(output, OUTPUTS - 1) * GROUPS, tl.arange(0, GROUP)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for group in range(GROUPS):
        column = group * GROUP + member[None, :]
        left = tl.load(x + row * INPUTS + column, (row < rows) & (column < INPUTS), other=0)
        right = tl.load(values + (first_group + group) * GROUP + member[:, None]).to(left.dtype)
        sums += tl.dot(left, right, input_precision="ieee") * tl.load(scales + first_group + group).to(tl.float32)
    tl.store(y + row * OUTPUTS + output, sums, (row < rows) & (output < OUTPUTS))
