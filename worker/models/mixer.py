"""What the decoder, the KV cache and the input batch need of the part of a layer that mixes tokens."""

from typing import Protocol

from torch import Tensor

from ..kv_cache.spec import LayerSpec
from ..ops.arrays import Ints
from ..ops.gated_delta import StatePlanner
from .batch import ForwardBatch
from .config import Rotary


class Planner(Protocol):
    """The part of a mixer's kernels that lays out a step's work on the host, once for all the layers of a group."""

    def plan(self, counts: Ints, positions: Ints) -> Ints:
        """counts: the rows of each sequence in the step. positions: those of all the rows, without padding."""

    def max_plan_size(self, rows: int) -> int:
        """The most numbers that the plan for so many rows can have. At 0, no plan is asked for."""


class Mixer(Protocol):
    """Attention, or whatever takes its place. It is the only part of a layer that keeps anything between steps."""

    @property
    def kv_cache_spec(self) -> LayerSpec | None:
        """What it keeps in this rank's cache, or None if it reads another layer's."""

    @property
    def rotary(self) -> Rotary | None:
        """Its rotary embedding, if it has one. The batch then has that table under its layer's number."""

    @property
    def kernels(self) -> Planner | StatePlanner: ...

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, hidden_size], summed over the ranks"""
