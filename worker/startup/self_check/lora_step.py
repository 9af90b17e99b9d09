"""Random adapters, and rows that use them, for the tuner to time and for the checks to compare on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....protocol.adapter import Adapter, AdapterId, Factors, LoraModule, Shape
from ...ops import Ops
from ...ops.arrays import Ints
from ...ops.lora import RANK_BLOCK, LoraBatch, LoraShape, most_tiles, pack_part, padded_rank, part_numbers, plan_tiles


class LoraStep(NamedTuple):
    """One matrix's inputs and results in a step. What no adapter has written in a slot is NaN."""

    shape: LoraShape
    y: Tensor
    x: Tensor
    row_slots: Ints
    batch: LoraBatch
    factors: Tensor  # those of the batch, before they were encoded

    @classmethod
    def random(cls, ops: Ops, shape: LoraShape, ranks: Sequence[int], row_slots: Sequence[int]) -> "LoraStep":
        """Slot i has the rank `ranks[i]` in its first part, and the following ranks in its others."""
        (inputs, outputs, is_lookup), slots, rows, device = shape, len(ranks), len(row_slots), ops.device
        size = sum(part_numbers(inputs, each, max(ranks)) for each in outputs)
        factors = torch.full((slots, size), torch.nan, dtype=ops.dtype, device=device)
        places = np.zeros((len(outputs), slots, 2), np.int32)
        for slot in range(slots):
            start = 0
            for part, width in enumerate(outputs):
                if rank := ranks[(slot + part) % slots]:
                    a = torch.randn(rank, inputs, device=device) * (1 if is_lookup else inputs**-0.5)
                    target = factors[slot, start:][: part_numbers(inputs, width, rank)]
                    pack_part(target, a, torch.randn(width, rank, device=device) * rank**-0.5)
                    places[part, slot] = start // RANK_BLOCK, padded_rank(rank) // RANK_BLOCK
                    start += len(target)
        if is_lookup:  # some are another rank's tokens
            x = torch.randint(-inputs // 8, inputs + inputs // 8, (rows,), dtype=torch.int32, device=device)
        else:
            x = torch.randn(rows, inputs, dtype=ops.dtype, device=device)
        y, own_slots = torch.randn(rows, sum(outputs), dtype=ops.dtype, device=device), np.array(row_slots, np.int32)
        tiles = ops.upload(plan_tiles(own_slots, most_tiles(rows, slots)))
        encoded = ops.encode_lora_factors(factors.flatten()).view(slots, -1)
        return cls(
            shape, y, x, own_slots, LoraBatch(encoded, ops.upload(places), tiles, padded_rank(max(ranks))), factors
        )

    def one_row(self, ops: Ops, row: int) -> "LoraStep":
        rows = slice(row, row + 1)
        batch = self.batch._replace(tiles=ops.upload(plan_tiles(self.row_slots[rows], 1)))
        return LoraStep(self.shape, self.y[rows], self.x[rows].clone(), self.row_slots[rows], batch, self.factors)

    def run(self, ops: Ops) -> Tensor:
        ops.lora(self.shape)(y := self.y.clone(), self.x, self.batch, 0)
        return y


def random_adapter(shapes: dict[str, Shape], name: AdapterId) -> Adapter:
    """An adapter of rank 2 for the first layer and the modules outside the layers. The name is its seed."""
    rng, factors = np.random.default_rng(list(name.encode())), []
    for module, (outputs, inputs) in shapes.items():
        if module.startswith("layers.0.") or not module.startswith("layers."):
            a, b = (rng.standard_normal(2 * size, np.float32).data.cast("B") for size in (inputs, outputs))
            factors.append(Factors(LoraModule(module, (outputs, inputs), 2, 0.2 * inputs**-0.5, "F32"), a, b))
    return Adapter.pack(factors)
