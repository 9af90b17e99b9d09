"""What the decoder, the KV cache and the input batch need of the part of a layer that mixes tokens."""

from typing import Protocol

from torch import Tensor

from ..kv_cache.spec import LayerSpec
from ..ops import AttentionPlanner
from ..ops.gated_delta import StatePlanner
from .batch import ForwardBatch
from .config import Rotary


class Mixer(Protocol):
    """Attention, or whatever takes its place. It is the only part of a layer that keeps anything between steps."""

    @property
    def kv_cache_spec(self) -> LayerSpec | None:
        """What it keeps in this rank's cache, or None if it reads another layer's."""

    @property
    def rotary(self) -> Rotary | None:
        """Its rotary embedding, if it has one. The batch then has that table under its layer's number."""

    @property
    def kernels(self) -> AttentionPlanner | StatePlanner: ...

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, hidden_size], summed over the ranks"""
