"""How work is cut into programs. Constants follow from the model and the card alone, so no batch compiles anything."""

from typing import NamedTuple

import torch

from .. import AttentionShape
from .device import DeviceProperties

LEAST_DOT = 16  # `tl.dot` takes nothing narrower
MAX_SPLITS = 64
_PROGRAMS_PER_PROCESSOR = 8  # more than run at once, so that those with short contexts make way for others


class Tiling(NamedTuple):
    """One attention program takes `rows` pairs of a token and a head, and goes through their keys `keys` at a time."""

    rows: int
    keys: int
    warps: int
    stages: int


def padded(size: int) -> int:
    """The sides of Triton's tensors are powers of two."""
    return 1 << (size - 1).bit_length()


def warps_for(elements: int) -> int:
    """Each thread gets a vector of eight or more. With fewer, two warps would hold the same elements."""
    return min(max(elements // (32 * 8), 1), 16)


def heads_together(shape: AttentionShape) -> int:
    """How many of the heads that share their keys go in one program, which then reads those keys once for them all."""
    group = shape.heads // shape.kv_heads
    return max(count for count in range(1, LEAST_DOT + 1) if group % count == 0)


def tilings(head_size: int, dtype: torch.dtype, card: DeviceProperties) -> tuple[Tiling, Tiling]:
    """For single tokens, which are bound by memory, and for prompts, which are bound by arithmetic.

    Keys are found through the block table, so it takes two stages to load one tile ahead. These fit in the 99 KiB of
    shared memory of sm_89, and leave room for several programs of single tokens to cover each other's waits.
    """
    if dtype == torch.float32 or not card.is_modern:  # no tensor cores, and so the operands have to fit in registers
        return Tiling(LEAST_DOT, 16, warps=4, stages=1), Tiling(32, 16, warps=8, stages=1)
    if head_size > 128:
        return Tiling(LEAST_DOT, 32, warps=4, stages=3), Tiling(64, 32, warps=4, stages=3)
    return Tiling(LEAST_DOT, 64, warps=4, stages=3), Tiling(128, 64, warps=8, stages=5)


def splits_for(programs: int, card: DeviceProperties) -> int:
    """Into how many parts each context is cut, so that even a small batch keeps the whole card reading."""
    return min(-(-_PROGRAMS_PER_PROCESSOR * card.processors // max(programs, 1)), MAX_SPLITS)
