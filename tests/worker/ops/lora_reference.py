"""What any device's kernels for adapters are held to."""

import torch

from tokenyard.worker.ops.lora import NO_ADAPTER, RANK_BLOCK, LoraShape, unpack_part
from tokenyard.worker.startup.self_check.lora_step import LoraStep

SHAPES = [LoraShape(70, (300, 1, 33)), LoraShape(1100, (64,)), LoraShape(50, (40,), is_lookup=True)]
ROW_SLOTS = [1, NO_ADAPTER, 0, 2, *[1, 1, 0] * 10, NO_ADAPTER]  # the second slot's rows fill more than a tile


def expected(step):
    """One row at a time, in float64."""
    (inputs, outputs, is_lookup), y = step.shape, step.y.double()
    for row, slot in enumerate(step.row_slots):
        x = (torch.arange(inputs, device=y.device) == step.x[row] if is_lookup else step.x[row]).double()
        for part, target in enumerate(y[row].split(outputs)):
            start, rank = (RANK_BLOCK * step.batch.places[part, slot]).tolist()
            if rank and slot != NO_ADAPTER:
                a, b = unpack_part(step.factors[slot, start:].double(), inputs, len(target), rank)
                target += b @ (a @ x)
    return y


def assert_right_and_the_same_alone(ops, shape, tolerance, exact=True):
    torch.manual_seed(0)
    step = LoraStep.random(ops, shape, [3, 33, 0], ROW_SLOTS)
    y = step.run(ops)
    torch.testing.assert_close(y.double(), expected(step), atol=4 * tolerance, rtol=tolerance)
    assert torch.equal(y[[1, -1]], step.y[[1, -1]])
    for row in (0, 2, 32) if exact else ():
        assert torch.equal(step.one_row(ops, row).run(ops)[0], y[row])
