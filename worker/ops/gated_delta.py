"""The gated delta rule: a mixer that keeps a state of fixed size for each sequence, in place of keys and values.

For each token, all of q, k and v pass a causal depthwise convolution and SiLU. Then q and k get a length of 1, and q
is divided by sqrt(key_size). Each value head has a matrix S, [value_size, key_size]:

    S = S * exp(decay_rate * softplus(a + dt_bias))
    S = S + sigmoid(b) * outer(v - S @ k, k)
    output = rms_norm(S @ q) * silu(z)
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .arrays import Ints
from .state import StateMetadata

L2_EPS = 1e-6
"""Is added to the squared length of a query or a key."""


class DeltaShape(NamedTuple):
    """The heads of one gated delta layer on one rank. Consecutive value heads share a key head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Those of the convolution: the queries, the keys and the values."""
        return 2 * self.key_width + self.value_width


class DeltaWeights(NamedTuple):
    """What a layer has besides its projections."""

    conv: Tensor  # [taps, channels]; the last tap multiplies the token's own input
    decay_rates: Tensor  # [value_heads], below zero
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_size]
    eps: float  # of that norm

    def on(self, device: torch.device) -> "DeltaWeights":
        """The same weights on a device, contiguous and in float32."""
        conv, rates, bias, norm = (each.to(device, torch.float32).contiguous() for each in self[:4])
        return DeltaWeights(conv, rates, bias, norm, self.eps)


class DeltaState(NamedTuple):
    """One layer's states, by slot."""

    recurrent: Tensor  # [slots, value_heads, value_size, key_size], in float32
    window: Tensor  # [slots, taps - 1, channels]: the convolution's last inputs, oldest first, in the activations' type


class StatePlanner(Protocol):
    """The part of a recurrent mixer's kernels that lays out a step's work on the host, once for all the layers."""

    def plan(self, counts: Ints, target_rows: Ints, rows: int) -> Ints:
        """counts: the rows of each chunk. target_rows: in order, those with a target. `rows` includes the padding."""

    def max_plan_size(self, rows: int) -> int:
        """The most numbers that the plan for so many rows can have. At 0, no plan is asked for."""


class GatedDelta(StatePlanner, Protocol):
    """One layer's weights and kernels. They hold no state, and work on the tensors that they are given."""

    def __call__(self, qkvz: Tensor, ba: Tensor, state: DeltaState, metadata: StateMetadata, plan: Tensor) -> Tensor:
        """Runs each chunk from its source slot, and writes its target slots. -> [rows, value_width]

        qkvz: [rows, channels + value_width]. ba: [rows, 2 * value_heads], with every b before every a.
        """


class UnplannedDelta:
    """The planning half of a `GatedDelta` that works from the metadata alone."""

    def plan(self, counts: Ints, target_rows: Ints, rows: int) -> Ints:
        return np.zeros(0, np.int32)

    def max_plan_size(self, rows: int) -> int:
        return 0
