"""Converts to and from FP8 E4M3 in kernels. Bytes are converted with integer arithmetic, which any card has."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..plain.attention import FP8
from ..plain.linear import FP8_STEP, LEAST_FP8_SCALE
from .tiling import padded, warps_for

_NUMBERS_PER_PROGRAM = 2048  # or one block, if that is more
_STEP, _LEAST_SCALE = tl.constexpr(FP8_STEP), tl.constexpr(LEAST_FP8_SCALE)


def round_rows(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Rounds as `plain.linear.round_to_fp8` does. Returns the numbers in FP8, and their scales: [blocks, rows]."""
    (rows, width), lanes = x.shape, padded(block)
    blocks, together = triton.cdiv(width, block), max(_NUMBERS_PER_PROGRAM // lanes, 1)
    rounded, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(blocks, rows, dtype=torch.float32)
    grid, warps = (rows, triton.cdiv(blocks, together)), warps_for(together * lanes)
    _round_rows[grid](rounded, scales, x, width, block, together, lanes, num_warps=warps)
    return rounded.view(FP8), scales


@triton.jit
def _round_rows(
    rounded: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOGETHER: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program rounds TOGETHER blocks of a row. rounded, x: [rows, WIDTH]. scales: [blocks, rows]."""
    block, lane = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None], tl.arange(0, LANES)[None, :]
    at = tl.program_id(0).to(tl.int64) * WIDTH + block * BLOCK + lane
    inside = (lane < BLOCK) & (block * BLOCK + lane < WIDTH)
    numbers = tl.load(x + at, inside, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(numbers), 1, keep_dims=True) * _STEP, _LEAST_SCALE)
    tl.store(rounded + at, narrow(numbers * tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale), tl.uint8), inside)
    tl.store(scales + block * tl.num_programs(0) + tl.program_id(0), scale, block * BLOCK < WIDTH)


@triton.jit
def narrow(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Rounds float32 to TYPE, to the nearest even. A TYPE of uint8 stands for FP8, which saturates at 448."""
    if tl.uint8 == TYPE:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (127 - 7 << 3)  # drops 20 bits, and moves the bias
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the sum's last place is FP8's least step
        x = tl.where(size < 1 / 64, subnormal, normal) | x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return x.to(TYPE)


@triton.jit
def widen(cached: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Keys, values or weights as TYPE, exactly. A uint8 stands for FP8."""
    if cached.dtype == tl.uint8:
        # With its exponent in the low bits of float16's, an FP8 number reads as 2 ** -8 of itself.
        bits = cached.to(tl.uint16) << 7
        cached = (bits + (bits & 0x4000)).to(tl.float16, bitcast=True) * 256.0
    return cached.to(TYPE)
