"""A step's `StateSlots` as arrays on the device."""

import numpy as np
import torch
from torch import Tensor

from ..kv_cache.states import StateSlots
from ..models.batch import BatchStates
from ..ops import Ops
from ..ops.arrays import Ints, ints
from ..ops.gated_delta import StatePlanner
from ..ops.state import NO_SLOT, StateMetadata


class StateInputs:
    """What the recurrent layers read besides their rows. Its tensors never move, so graphs can replay over them."""

    def __init__(
        self, ops: Ops, states: dict[int, tuple[Tensor, ...]], planner: StatePlanner, sequences: int, max_rows: int
    ) -> None:
        self._ops, self._states, self._planner, self._sequences = ops, states, planner, sequences
        self._plan = torch.zeros(planner.max_plan_size(max_rows), dtype=torch.int32, device=ops.device)
        # The starts, the sources and the targets lie end to end, so that a step makes one copy.
        self._first_source, self._first_target = sequences + 1, 2 * sequences + 1
        self._numbers = torch.full([self._first_target + max_rows], NO_SLOT, dtype=torch.int32, device=ops.device)
        self._numbers[: self._first_source].fill_(0)

    def fill(self, slots: StateSlots | None, counts: Ints, size: int) -> None:
        """Lays out the slots of chunks that have `counts` rows, in a step that is padded to `size`."""
        assert slots is not None, "The limits lack this model's state slots. See `with_groups`."
        numbers = np.full(self._first_target + size, NO_SLOT, np.int32)
        starts, sources, targets = np.split(numbers, [self._first_source, self._first_target])
        starts[0], starts[1 : len(counts) + 1] = 0, counts.cumsum()
        starts[len(counts) + 1 :] = starts[len(counts)]
        sources[: len(counts)] = [NO_SLOT if slot is None else slot for slot in slots.sources]
        targets[slots.rows] = slots.targets
        self._numbers[: len(numbers)].copy_(self._ops.upload(numbers))
        if len(self._plan):
            plan = self._planner.plan(counts, ints(slots.rows), size)
            self._plan[: len(plan)].copy_(self._ops.upload(plan))

    def read(self, size: int) -> BatchStates:
        """The inputs of a step of `size` rows, which has room for as many chunks as such a step can have."""
        chunks, numbers = min(size, self._sequences), self._numbers
        sources, targets = numbers[self._first_source :][:chunks], numbers[self._first_target :][:size]
        return BatchStates(self._states, StateMetadata(numbers[: chunks + 1], sources, targets), self._plan)
