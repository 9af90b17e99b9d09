"""Adapters in plain torch. It reads the tiles on the host, and multiplies one adapter at a time."""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lora import RANK_BLOCK, LoraBatch, LoraShape, unpack_part
from .linear import look_up


class PlainLora(NamedTuple):
    """A `Lora` for any device."""

    shape: LoraShape

    def __call__(self, y: Tensor, x: Tensor, batch: LoraBatch, first_part: int) -> None:
        inputs, outputs, is_lookup = self.shape
        by_slot: dict[int, list[int]] = defaultdict(list)
        for slot, count, *tile_rows in batch.tiles.tolist():
            by_slot[slot] += tile_rows[:count]
        places = batch.places[first_part : first_part + len(outputs)].tolist()
        for slot in filter(by_slot.get, by_slot):
            rows = torch.tensor(by_slot[slot], device=x.device)
            own = x[rows]
            for target, part in zip(torch.split(y, list(outputs), dim=1), places, strict=True):
                start, rank = (RANK_BLOCK * each for each in part[slot])
                if rank:
                    a, b = unpack_part(batch.factors[slot, start:], inputs, target.shape[1], rank)
                    reduced = look_up(own, inputs, a.T.__getitem__) if is_lookup else F.linear(own, a)
                    target[rows] += F.linear(reduced, b)
