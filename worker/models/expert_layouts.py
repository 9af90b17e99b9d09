"""The ways in which checkpoints store a layer's experts, and which of them each family comes in."""

from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ..ops.experts import ExpertWeights
from .checkpoint import Checkpoint
from .partition import Partition, Projection
from .tensor_parallel import Split
from .weight_formats import WeightFormat


class StoredExperts(NamedTuple):
    """One layer's experts in a checkpoint."""

    checkpoint: Checkpoint
    weight_format: WeightFormat
    prefix: str  # of their tensors' names
    experts: int
    width: int
    hidden_size: int

    def read(self, name: str, expert: int, *shape: int) -> Tensor:
        """One expert's part of a tensor [experts, *shape]."""
        return self.checkpoint.read(self.prefix + name, (self.experts, *shape), slice(expert, expert + 1))[0]


class ExpertLayout(Protocol):
    def is_in(self, stored: StoredExperts) -> bool: ...

    def read(self, stored: StoredExperts, expert: int) -> ExpertWeights: ...


class Separate(NamedTuple):
    """Each expert is three linear layers with these names, under `experts.NUMBER.`."""

    gate: str
    up: str
    down: str

    def is_in(self, stored: StoredExperts) -> bool:
        return f"{stored.prefix}experts.0.{self.gate}.weight" in stored.checkpoint

    def read(self, stored: StoredExperts, expert: int) -> ExpertWeights:
        prefix = f"{stored.prefix}experts.{expert}."
        width, hidden = Split.whole(stored.width), Split.whole(stored.hidden_size)
        gate_up = Partition([Projection(self.gate, width), Projection(self.up, width)], hidden)
        down = Partition([Projection(self.down, hidden)], width)
        read = stored.weight_format.read
        return ExpertWeights(read(stored.checkpoint, prefix, gate_up), read(stored.checkpoint, prefix, down))


class Stacked(NamedTuple):
    """Two tensors with these names hold every expert."""

    gate_up: str  # [experts, 2 * width, hidden_size], the gate's half first
    down: str  # [experts, hidden_size, width]

    def is_in(self, stored: StoredExperts) -> bool:
        return stored.prefix + self.gate_up in stored.checkpoint

    def read(self, stored: StoredExperts, expert: int) -> ExpertWeights:
        width, hidden = stored.width, stored.hidden_size
        return ExpertWeights(
            stored.read(self.gate_up, expert, 2 * width, hidden), stored.read(self.down, expert, hidden, width)
        )


class Interleaved:
    """gpt-oss's: stacked as [experts, inputs, outputs], with biases, and with the gate in the even outputs."""

    def is_in(self, stored: StoredExperts) -> bool:
        return f"{stored.prefix}experts.gate_up_proj_bias" in stored.checkpoint

    def read(self, stored: StoredExperts, expert: int) -> ExpertWeights:
        width, hidden = stored.width, stored.hidden_size
        return ExpertWeights(
            _gate_first(stored.read("experts.gate_up_proj", expert, hidden, 2 * width).T),
            stored.read("experts.down_proj", expert, width, hidden).T.contiguous(),
            _gate_first(stored.read("experts.gate_up_proj_bias", expert, 2 * width)),
            stored.read("experts.down_proj_bias", expert, hidden),
        )


def _gate_first(interleaved: Tensor) -> Tensor:
    return torch.cat([interleaved[0::2], interleaved[1::2]])


Layouts: TypeAlias = tuple[ExpertLayout, ...]
"""Those that a family may be stored in. The first is the published one."""

# transformers holds experts as the second, and quantisers save them as the first.
_SEPARATE, _STACKED = (
    Separate("gate_proj", "up_proj", "down_proj"),
    Stacked("experts.gate_up_proj", "experts.down_proj"),
)

QWEN: Layouts = (_SEPARATE, _STACKED)  # and GLM
MIXTRAL: Layouts = (Separate("w1", "w3", "w2"), _SEPARATE, _STACKED)
GRANITE: Layouts = (Stacked("input_linear.weight", "output_linear.weight"), _SEPARATE, _STACKED)
GEMMA: Layouts = (_STACKED, _SEPARATE)
GPT_OSS: Layouts = (Interleaved(),)
