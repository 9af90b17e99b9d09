"""The layer that most families share: a mixer and a feed-forward, each after a norm and inside a residual."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from ..batch import ForwardBatch
from ..mixer import Mixer
from .norm import RMSNorm

FeedForward: TypeAlias = Callable[[Tensor, ForwardBatch], Tensor]


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    """h += mixer(norm(h)), and then h += feed_forward(norm(h)). It is a `decoder.Layer`."""

    mixer_norm: RMSNorm
    mixer: Mixer
    feed_forward_norm: RMSNorm
    feed_forward: FeedForward

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.mixer(self.mixer_norm(x, residual), batch)
        return self.feed_forward(self.feed_forward_norm(x, residual), batch)
