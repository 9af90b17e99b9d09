"""What a mixture of experts is made of: a router, which chooses experts for each row, and the experts themselves."""

from typing import Literal, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from .quantization import QuantizedWeight

Activation: TypeAlias = Literal["silu", "gelu_tanh", "swiglu_oai"]
"""How a gate and an up projection are combined. The first two are activation(gate) * up.

`swiglu_oai` is gpt-oss's: g * sigmoid(OAI_ALPHA * g) * (u + 1), where g is the gate cut off above OAI_LIMIT, and u is
the up projection cut off at that size on both sides.
"""

OAI_ALPHA, OAI_LIMIT = 1.702, 7.0


class Routing(NamedTuple):
    """How a row's router logits become its experts and their weights. All of it is done in float32.

    An expert's score is the softmax or the sigmoid of the logits. The `top_k` with the highest score + `score_bias`
    are chosen. Their weights are their scores without the bias, perhaps scaled to a sum of 1, times `expert_scales`.
    Of tied experts or groups, the first is chosen.
    """

    top_k: int
    renormalize: bool
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    score_bias: Tensor | None = None  # [experts], on the host
    expert_scales: Tensor | None = None  # likewise
    groups: int = 1  # equal runs of experts, each ranked by the sum of its two best biased scores
    top_groups: int = 1  # experts are chosen from only this many of them


class Router(Protocol):
    """A weight [experts, hidden_size], perhaps a bias, and a `Routing`."""

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, hidden_size] -> each row's experts, best first, in int32, and their weights: both [rows, top_k]"""


class ExpertWeights(NamedTuple):
    """One expert's tensors, on the host. All the experts of a layer have the same shapes and formats."""

    gate_up: Tensor | QuantizedWeight  # [2 * width, hidden_size], the gate's half first
    down: Tensor | QuantizedWeight  # [hidden_size, width]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Experts(Protocol):
    """The experts of one layer that one rank holds."""

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each row's experts, in a fixed order. An expert that another rank holds adds nothing.

        x and the result: [rows, hidden_size]. The others are what a `Router` gave.
        """
