"""Converts to and from FP8 E4M3 inside kernels. Bytes are converted with integer arithmetic, which any card has."""

import triton
import triton.language as tl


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
    """Cached keys or values as TYPE, exactly."""
    if cached.dtype == tl.uint8:
        # With its exponent in the low bits of float16's, an FP8 number reads as 2 ** -8 of itself.
        bits = cached.to(tl.uint16) << 7
        cached = (bits + (bits & 0x4000)).to(tl.float16, bitcast=True) * 256.0
    return cached.to(TYPE)
