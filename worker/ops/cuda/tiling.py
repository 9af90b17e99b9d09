"""How work is cut into programs. Constants follow from the model and the card alone, so no batch compiles anything."""

from typing import NamedTuple

import torch

from .. import AttentionShape
from .device import DeviceProperties

LEAST_DOT = 16  # `tl.dot` takes nothing narrower
MAX_SPLITS = 64
_PROGRAMS_PER_SM = 8  # more than run at once, so that those with short contexts make way for others


class Tiling(NamedTuple):
    """One attention program takes `rows` pairs of a token and a head, and goes through their keys `keys` at a time."""

    rows: int
    keys: int
    warps: int
    stages: int


def padded(size: int) -> int:
    """The next power of two, which each side of a Triton tensor has to be."""
    return 1 << (size - 1).bit_length()


def warps_for(elements: int) -> int:
    """The warps for a program with so many elements.

    Each thread gets a vector of eight or more. With fewer, two warps would hold the same elements.
    """
    return min(max(elements // (32 * 8), 1), 16)


def heads_together(shape: AttentionShape) -> int:
    """How many of the heads that share their keys go in one program, which then reads those keys once for them all."""
    group = shape.heads // shape.kv_heads
    return max(count for count in range(1, LEAST_DOT + 1) if group % count == 0)


def tilings(head_size: int, dtype: torch.dtype, properties: DeviceProperties) -> tuple[Tiling, Tiling]:
    """The tilings for decode, which is bound by memory, and for prefill, which is bound by arithmetic.

    Keys are found through the block table, so it takes two stages to load one tile ahead. The tilings fit in the 99 KiB
    of shared memory of sm_89, and leave room for several decode programs to cover each other's waits.
    """
    if (
        dtype == torch.float32 or not properties.is_modern
    ):  # no tensor cores, and so the operands have to fit in registers
        return Tiling(LEAST_DOT, 16, warps=4, stages=1), Tiling(32, 16, warps=8, stages=1)
    if head_size > 128:
        return Tiling(LEAST_DOT, 32, warps=4, stages=3), Tiling(64, 32, warps=4, stages=3)
    return Tiling(LEAST_DOT, 64, warps=4, stages=3), Tiling(128, 64, warps=8, stages=5)


def splits_for(programs: int, properties: DeviceProperties) -> int:
    """Into how many parts each context is cut, so that even a small batch keeps the whole card reading."""
    return min(-(-_PROGRAMS_PER_SM * properties.num_sms // max(programs, 1)), MAX_SPLITS)
