"""Gemma 4: Gemma 3's layer with plain norms, to which a model may add shared KV, per-layer inputs and experts."""

import torch
from torch import Tensor

from ...protocol.errors import SetupError
from ..ops.experts import Routing
from . import expert_layouts
from .batch import ForwardBatch
from .config import layer_window
from .decoder import Decoder
from .gemma3 import embedding_scale
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.embedding import VocabParallelEmbedding
from .layers.experts import MixtureOfExperts
from .layers.feed_forward import DenseFeedForward
from .layers.linear import ReplicatedLinear
from .layers.norm import RMSNorm
from .loader import Loader


class _Layer:
    """Gemma 3's two branches, and perhaps a third for the layer's own input. The sum is multiplied by a scalar."""

    def __init__(self, hf_config: HFConfig, loader: Loader, index: int, prefix: str) -> None:
        window, kv_layer = layer_window(hf_config, index), _kv_layer(hf_config, index)
        self._mixer_norm = RMSNorm(loader, f"{prefix}input_layernorm.")
        self.mixer = Attention(
            loader,
            f"{prefix}self_attn.",
            index,
            names=("q_proj", "k_proj", "k_proj" if hf_config.attention_k_eq_v and not window else "v_proj"),
            qkv_bias=hf_config.attention_bias,
            output_bias=hf_config.attention_bias,
            qk_norm=True,
            v_norm=True,
            window=window,
            scale=1.0,
            kv_layer=kv_layer,
        )
        self._post_mixer_norm = RMSNorm(loader, f"{prefix}post_attention_layernorm.")
        self._feed_forward_norm = RMSNorm(loader, f"{prefix}pre_feedforward_layernorm.")
        width = hf_config.intermediate_size * (2 if hf_config.use_double_wide_mlp and kv_layer is not None else 1)
        self._feed_forward = DenseFeedForward(loader, f"{prefix}mlp.", width=width, activation="gelu_tanh")
        has_experts = getattr(hf_config, "enable_moe_block", False)
        self._experts = _Experts(hf_config, loader, prefix) if has_experts else None
        self._post_feed_forward_norm = RMSNorm(loader, f"{prefix}post_feedforward_layernorm.")
        self._own_input = _InputBranch(loader, index, prefix, size) if (size := _input_size(hf_config)) else None
        self._scalar = loader.vector(f"{prefix}layer_scalar", 1)

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        x = self._post_mixer_norm(self.mixer(self._mixer_norm(x, residual), batch))
        x = self._feed_forward(self._feed_forward_norm(x, residual), batch)
        if self._experts:
            x = self._experts(x, residual, batch)
        x = self._post_feed_forward_norm(x)
        if self._own_input:
            x = self._own_input(residual.add_(x), batch)
        residual.mul_(self._scalar)
        return x.mul_(self._scalar)


class _Experts:
    """Experts that run beside the dense feed-forward. They, their router and the two results each have a norm."""

    def __init__(self, hf_config: HFConfig, loader: Loader, prefix: str) -> None:
        for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
            if not getattr(hf_config, key):
                raise SetupError(f"config.json is malformed: it has enable_moe_block, but no {key}.")
        experts = hf_config.num_experts
        scales = loader.checkpoint.read(f"{prefix}router.per_expert_scale", (experts,))
        self._mixture = MixtureOfExperts(
            loader,
            prefix,
            expert_layouts.GEMMA,
            Routing(hf_config.top_k_experts, renormalize=True, expert_scales=scales),
            experts=experts,
            width=hf_config.moe_intermediate_size,
            router="router.proj",
            activation="gelu_tanh",
        )
        self._router_norm = RMSNorm(loader, f"{prefix}router.", name="scale", scale=hf_config.hidden_size**-0.5)
        self._norm = RMSNorm(loader, f"{prefix}pre_feedforward_layernorm_2.")
        self._post_dense_norm = RMSNorm(loader, f"{prefix}post_feedforward_layernorm_1.")
        self._post_norm = RMSNorm(loader, f"{prefix}post_feedforward_layernorm_2.")

    def __call__(self, dense: Tensor, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """Adds the experts' result for `hidden` to the dense feed-forward's."""
        mixed = self._mixture(self._norm(hidden), batch, router_input=self._router_norm(hidden))
        return self._post_dense_norm(dense).add_(self._post_norm(mixed))


class _PerLayerInputs:
    """Gives each token an input for each layer: (a second embedding + norm(a projection of the first)) / sqrt(2)."""

    def __init__(self, loader: Loader, size: int) -> None:
        config, prefix = loader.config, loader.config.prefix
        self._layers, self._size, width = config.layers, size, config.layers * size
        self._embedding = VocabParallelEmbedding(loader, f"{prefix}embed_tokens_per_layer", width)
        self._embedding_scale = embedding_scale(loader, size)
        self._projection = ReplicatedLinear(loader, prefix, "per_layer_model_projection", width, config.hidden_size)
        # The projection is divided by sqrt(hidden_size) before the norm, which comes to the same as this eps.
        eps = config.norm_eps * config.hidden_size
        self._norm = RMSNorm(loader, f"{prefix}per_layer_projection_norm.", size=size, eps=eps)

    def __call__(self, embedded: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, layers, size]"""
        projected = self._norm(self._projection(embedded, batch).reshape(-1, self._size))
        looked_up = self._embedding(batch).mul_(self._embedding_scale).view(-1, self._layers, self._size)
        return looked_up.add_(projected.view_as(looked_up)).mul_(2**-0.5)


class _InputBranch:
    """norm(projection(gelu(gate(h)) * the layer's own input))"""

    def __init__(self, loader: Loader, index: int, prefix: str, size: int) -> None:
        self._ops, self._index, hidden_size = loader.ops, index, loader.config.hidden_size
        self._gate = ReplicatedLinear(loader, prefix, "per_layer_input_gate", size, hidden_size)
        self._projection = ReplicatedLinear(loader, prefix, "per_layer_projection", hidden_size, size)
        self._norm = RMSNorm(loader, f"{prefix}post_per_layer_input_norm.")

    def __call__(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        assert batch.per_layer_inputs is not None
        gate_and_input = torch.cat([self._gate(hidden, batch), batch.per_layer_inputs[:, self._index]], dim=1)
        return self._norm(self._projection(self._ops.act_and_mul(gate_and_input, "gelu_tanh"), batch))


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    return Decoder(
        loader,
        lambda index, prefix: _Layer(hf_config, loader, index, prefix),
        embedding_scale=embedding_scale(loader, hf_config.hidden_size),
        logit_cap=hf_config.final_logit_softcapping,
        per_layer_inputs=_PerLayerInputs(loader, size) if (size := _input_size(hf_config)) else None,
    )


def unused(hf_config: HFConfig) -> list[str]:
    """The keys' and values' weights that some checkpoints keep for the layers that read another's KV."""
    sharing = (index for index in range(hf_config.num_hidden_layers) if _kv_layer(hf_config, index) is not None)
    return [f"layers.{index}.self_attn.{name}." for index in sharing for name in ("k_proj", "v_proj", "k_norm")]


def _kv_layer(hf_config: HFConfig, index: int) -> int | None:
    """The last `num_kv_shared_layers` layers each read the KV of the last layer of their type that has its own."""
    types, first_sharing = hf_config.layer_types, hf_config.num_hidden_layers - hf_config.num_kv_shared_layers
    if index < first_sharing:
        return None
    if earlier := [layer for layer in range(first_sharing) if types[layer] == types[index]]:
        return earlier[-1]
    raise SetupError(f"config.json is malformed: its num_kv_shared_layers leaves no {types[index]} layer with KV.")


def _input_size(hf_config: HFConfig) -> int:
    """The width of a layer's own input, or 0 if there is none."""
    return getattr(hf_config, "hidden_size_per_layer_input", 0)
