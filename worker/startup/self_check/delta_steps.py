"""Random steps of a gated delta layer, for the tuner to time and for the checks to compare on."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ops import Ops
from ...ops.arrays import Ints, ints
from ...ops.gated_delta import DeltaShape, DeltaState, DeltaWeights, GatedDelta
from ...ops.state import NO_SLOT, StateMetadata


def random_delta(ops: Ops, shape: DeltaShape) -> GatedDelta:
    """A random layer that depends only on `shape`. Some of its heads forget within a token, and others in hundreds."""
    generator = torch.Generator().manual_seed(0)
    conv, dt_bias, norm = (
        torch.randn(size, generator=generator)
        for size in [(shape.taps, shape.channels), (shape.value_heads,), (shape.value_size,)]
    )
    decay_rates = -torch.logspace(-2.5, 0, shape.value_heads)
    return ops.gated_delta(shape, DeltaWeights(conv / shape.taps**0.5, decay_rates, dt_bias, norm, 1e-6))


class DeltaChunk(NamedTuple):
    """One sequence's part of a random step. It starts from zeros, from a snapshot, or from the slot that it ends in."""

    rows: int
    source: Literal["zeros", "snapshot", "in place"] = "snapshot"
    inner_targets: Sequence[int] = ()  # states are also stored after so many of its rows


EVERY_KIND = [
    DeltaChunk(1, "in place"),
    DeltaChunk(1, "zeros"),
    DeltaChunk(1),
    DeltaChunk(2, "in place"),  # its window keeps an input from before the step
    DeltaChunk(4, "in place", (1, 2, 3)),  # drafts
    DeltaChunk(2, "zeros", (1,)),
    DeltaChunk(11, "snapshot", (6,)),
]


class DeltaStep(NamedTuple):
    """One layer's inputs in a step. The slots that no chunk starts from hold NaN."""

    qkvz: Tensor
    ba: Tensor
    state: DeltaState
    counts: Ints
    sources: Ints
    targets: Ints  # by row, with the padding

    @classmethod
    def random(cls, ops: Ops, shape: DeltaShape, chunks: Sequence[DeltaChunk], padding: int = 0) -> "DeltaStep":
        def randn(*size: int, dtype: torch.dtype = ops.dtype) -> Tensor:
            return torch.randn(size, dtype=dtype, device=ops.device)

        counts = ints([chunk.rows for chunk in chunks])
        sources = ints([NO_SLOT if chunk.source == "zeros" else at for at, chunk in enumerate(chunks)])
        targets, slots = np.full(counts.sum() + padding, NO_SLOT, np.int32), len(chunks)
        for at, (chunk, first) in enumerate(zip(chunks, counts.cumsum() - counts, strict=True)):
            for rows in (*chunk.inner_targets, chunk.rows):
                is_in_place = rows == chunk.rows and chunk.source == "in place"
                targets[first + rows - 1], slots = (at, slots) if is_in_place else (slots, slots + 1)
        recurrent = randn(slots, shape.value_heads, shape.value_size, shape.key_size, dtype=torch.float32)
        state = DeltaState(recurrent.mul_(shape.key_size**-0.5), randn(slots, shape.taps - 1, shape.channels))
        for slot in set(range(slots)) - set(sources.tolist()):
            state.recurrent[slot] = state.window[slot] = torch.nan
        qkvz, ba = randn(len(targets), shape.channels + shape.value_width), randn(len(targets), 2 * shape.value_heads)
        return cls(qkvz, ba, state, counts, sources, targets)

    def with_own_state(self) -> "DeltaStep":
        return self._replace(state=DeltaState(*(each.clone() for each in self.state)))

    def arguments(self, ops: Ops, delta: GatedDelta) -> tuple[Tensor, Tensor, DeltaState, StateMetadata, Tensor]:
        """What to call the layer with. As in a graph, there is room for a chunk that is not used."""
        starts = ints([0, *self.counts.cumsum(), self.counts.sum()])
        metadata = StateMetadata(*map(ops.upload, (starts, ints([*self.sources, NO_SLOT]), self.targets)))
        plan = delta.plan(self.counts, np.flatnonzero(self.targets != NO_SLOT).astype(np.int32), len(self.targets))
        return self.qkvz, self.ba, self.state, metadata, ops.upload(plan)

    def run(self, ops: Ops, delta: GatedDelta) -> Tensor:
        """The results of the rows that are not padding. The targets' slots are written."""
        return delta(*self.arguments(ops, delta))[: self.counts.sum()]

    def run_alone(self, ops: Ops, delta: GatedDelta, chunk: int) -> Tensor:
        """One chunk's results, from a step for each of its rows, as in decoding. Only its last target is written."""
        end, results = int(self.counts[: chunk + 1].sum()), []
        source, target = self.sources[chunk : chunk + 1], self.targets[end - 1 : end]
        for row in range(end - self.counts[chunk], end):
            inputs = self.qkvz[row : row + 1].clone(), self.ba[row : row + 1].clone()
            results.append(DeltaStep(*inputs, self.state, ints([1]), source, target).run(ops, delta))
            source = target
        return torch.cat(results)
