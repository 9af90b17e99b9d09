"""How the adapters in a worker's slots, and the rows that use them, are laid out for the kernels of every device.

A *part* is a run of a matrix's outputs that belongs to one module, such as the keys of a fused `qkv`. An adapter adds
`B @ A @ x` to it, with its scale already in B. A slot holds its adapter's parts end to end at their own ranks, so a
step reads no more than the adapters that it runs. In a part, zeros pad the rank and the outputs to whole blocks:

    A: [rank / RANK_BLOCK, inputs, RANK_BLOCK]      B: [outputs / OUTPUT_BLOCK, rank, OUTPUT_BLOCK]
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .arrays import Ints

RANK_BLOCK, OUTPUT_BLOCK = 16, 32

TILE_ROWS = 16
"""The most rows in a *tile*: rows of one adapter, which are multiplied together wherever they lie in the batch."""

TILE_SLOT, TILE_COUNT, TILE_FIRST_ROW = range(3)
TILE_WIDTH = TILE_FIRST_ROW + TILE_ROWS

NO_ADAPTER = -1


class LoraShape(NamedTuple):
    """One rank's share of a matrix that adapters may change."""

    inputs: int
    outputs: tuple[int, ...]  # of each part
    is_lookup: bool = False  # its input is an index, which stands for a one-hot row or, if out of range, for zeros


class LoraBatch(NamedTuple):
    """The slots, and which of a step's rows use them."""

    factors: Tensor  # a row for each slot, with its numbers as `Ops.encode_lora_factors` gives them
    places: Tensor  # [parts, slots, 2], int32: where a part starts in its slot, and its rank, both over RANK_BLOCK
    tiles: Tensor  # [tiles, TILE_WIDTH], int32: a slot, a number of rows which may be 0, and those rows
    max_rank: int  # a multiple of RANK_BLOCK


class Lora(Protocol):
    """The kernels for one `LoraShape`. They hold no weights."""

    def __call__(self, y: Tensor, x: Tensor, batch: LoraBatch, first_part: int) -> None:
        """Adds each row's own adapter's term to `y`. Rows in no tile, and parts of rank 0, are left untouched.

        x: [rows, inputs], or for a lookup [rows] in int32. y: [rows, outputs]. The parts are those of `batch.places`
        from `first_part` on.
        """


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_BLOCK


def part_numbers(inputs: int, outputs: int, rank: int) -> int:
    """The room that a part takes in a slot."""
    return padded_rank(rank) * (inputs + outputs + -outputs % OUTPUT_BLOCK)


def pack_part(target: Tensor, a: Tensor, b: Tensor) -> None:
    """Fills `target`, which has the size that `part_numbers` gives. a: [rank, inputs]. b: [outputs, rank]."""
    (outputs, rank), inputs = b.shape, a.shape[1]
    own_a, own_b = _blocks(target, inputs, padded_rank(rank))
    if padding := -rank % RANK_BLOCK:
        a = F.pad(a, (0, 0, 0, padding))
    if padding or outputs % OUTPUT_BLOCK:
        b = F.pad(b, (0, padding, 0, -outputs % OUTPUT_BLOCK))
    own_a.copy_(torch.unflatten(a, 0, (-1, RANK_BLOCK)).transpose(1, 2))
    own_b.copy_(torch.unflatten(b, 0, (-1, OUTPUT_BLOCK)).transpose(1, 2))


def unpack_part(numbers: Tensor, inputs: int, outputs: int, rank: int) -> tuple[Tensor, Tensor]:
    """The A and B of the part with which `numbers` begins. `rank` is padded."""
    a, b = _blocks(numbers[: part_numbers(inputs, outputs, rank)], inputs, rank)
    return a.transpose(1, 2).flatten(0, 1), b.transpose(1, 2).flatten(0, 1)[:outputs]


def _blocks(part: Tensor, inputs: int, rank: int) -> tuple[Tensor, Tensor]:
    return part[: rank * inputs].view(-1, inputs, RANK_BLOCK), part[rank * inputs :].view(-1, rank, OUTPUT_BLOCK)


def most_tiles(rows: int, slots: int) -> int:
    """Enough tiles for so many rows, however they are divided among the slots."""
    return min(rows, rows // TILE_ROWS + slots)


def plan_tiles(row_slots: Ints, num_tiles: int) -> Ints:
    """`LoraBatch.tiles` for rows that each have a slot, or `NO_ADAPTER`."""
    rows = row_slots.argsort(kind="stable")[np.count_nonzero(row_slots == NO_ADAPTER) :]
    slots, tiles = row_slots[rows], np.zeros((num_tiles, TILE_WIDTH), np.int32)
    places = (np.arange(len(rows)) - slots.searchsorted(slots)) % TILE_ROWS  # within a tile
    own_tiles = (places == 0).cumsum() - 1
    tiles[own_tiles, TILE_SLOT], tiles[own_tiles, TILE_FIRST_ROW + places] = slots, rows
    tiles[:, TILE_COUNT] = np.bincount(own_tiles, minlength=num_tiles)
    return tiles
