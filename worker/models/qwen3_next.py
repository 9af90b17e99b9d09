"""Qwen3-Next: gated delta layers, with gated attention in every fourth, and experts beside a gated shared one.

Its norms multiply by 1 + weight.
"""

from collections.abc import Callable

from torch import Tensor

from ...protocol.errors import SetupError
from ..ops.experts import Routing
from ..ops.gated_delta import DeltaShape
from . import expert_layouts
from .batch import ForwardBatch
from .decoder import Decoder
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.decoder_layer import DecoderLayer
from .layers.experts import MixtureOfExperts
from .layers.feed_forward import DenseFeedForward
from .layers.gated_delta import GatedDeltaNet, share_of
from .layers.linear import UnroundedLinear
from .layers.norm import RMSNorm
from .loader import Loader
from .mixer import Mixer
from .partition import Partition, Projection
from .qwen3_moe import is_dense
from .tensor_parallel import Split, TPGroup

LAYER_TYPES = ["full_attention", "linear_attention"]

# Some configs have these, and vLLM heeds them. transformers computes as if each had one of these values.
_ASSUMED: dict[str, list[object]] = {"output_gate_type": ["silu", "swish"], "attn_output_gate": [True]}


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    def feed_forward(index: int, prefix: str) -> DenseFeedForward | MixtureOfExperts:
        if is_dense(hf_config, index):
            return DenseFeedForward(loader, prefix)
        return mixture(hf_config, loader, prefix, hf_config.norm_topk_prob)

    return build_hybrid(hf_config, loader, feed_forward, by_key_head=True)


def build_hybrid(
    hf_config: HFConfig,
    loader: Loader,
    feed_forward: Callable[[int, str], DenseFeedForward | MixtureOfExperts],
    by_key_head: bool,
) -> Decoder:
    """The model around the feed-forwards, which Qwen3.5 shares. `by_key_head` is as in `GatedDeltaNet`."""
    shape = _delta_shape(hf_config)

    def mixer(index: int, prefix: str) -> Mixer:
        if hf_config.layer_types[index] == "linear_attention":
            return GatedDeltaNet(loader, f"{prefix}linear_attn.", index, shape, by_key_head=by_key_head)
        bias, prefix = hf_config.attention_bias, f"{prefix}self_attn."
        return Attention(
            loader, prefix, index, qkv_bias=bias, output_bias=bias, qk_norm=True, norm_offset=1, output_gate=True
        )

    def layer(index: int, prefix: str) -> DecoderLayer:
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm.", offset=1),
            mixer(index, prefix),
            RMSNorm(loader, f"{prefix}post_attention_layernorm.", offset=1),
            feed_forward(index, f"{prefix}mlp."),
        )

    return Decoder(loader, layer, norm=RMSNorm(loader, f"{loader.config.prefix}norm.", offset=1))


def mixture(hf_config: HFConfig, loader: Loader, prefix: str, renormalize: bool) -> MixtureOfExperts:
    routing = Routing(hf_config.num_experts_per_tok, renormalize=renormalize)
    experts, width = hf_config.num_experts, hf_config.moe_intermediate_size
    shared = _GatedSharedExpert(loader, prefix, hf_config.shared_expert_intermediate_size)
    return MixtureOfExperts(loader, prefix, expert_layouts.QWEN, routing, experts=experts, width=width, shared=shared)


def check(hf_config: HFConfig, tp: TPGroup) -> None:
    for key, assumed in _ASSUMED.items():
        if (value := getattr(hf_config, key, None)) not in [None, *assumed]:
            raise SetupError(f"config.json has the {key} {value!r}, and only {assumed[0]!r} is implemented.")
    share_of(_delta_shape(hf_config), tp)


def unused(hf_config: HFConfig) -> list[str]:
    """The layers that predict further tokens."""
    return ["mtp."]


def _delta_shape(hf_config: HFConfig) -> DeltaShape:
    return DeltaShape(
        key_heads=hf_config.linear_num_key_heads,
        value_heads=hf_config.linear_num_value_heads,
        key_size=hf_config.linear_key_head_dim,
        value_size=hf_config.linear_value_head_dim,
        taps=hf_config.linear_conv_kernel_dim,
    )


class _GatedSharedExpert(DenseFeedForward):
    """An expert that every token passes through, with a weight that is the sigmoid of a projection of the token."""

    def __init__(self, loader: Loader, prefix: str, width: int) -> None:
        super().__init__(loader, f"{prefix}shared_expert.", width=width)
        gate = Partition([Projection("shared_expert_gate", Split.whole(1))], Split.whole(loader.config.hidden_size))
        self._gate = UnroundedLinear(loader, prefix, gate)

    def partial(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        self._ops.sigmoid_gate(term := super().partial(x, batch), self._gate(x, batch))
        return term
