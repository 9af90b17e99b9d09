"""Granite MoE: Granite with experts in every layer, weighted by a softmax over the chosen ones' logits."""

from ..ops.experts import Routing
from . import expert_layouts, granite
from .decoder import Decoder
from .hf_config import HFConfig
from .layers.experts import MixtureOfExperts
from .loader import Loader


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    def experts(prefix: str) -> MixtureOfExperts:
        prefix += "block_sparse_moe."
        return MixtureOfExperts(
            loader,
            prefix,
            expert_layouts.GRANITE,
            Routing(hf_config.num_experts_per_tok, renormalize=True),
            experts=hf_config.num_local_experts,
            width=hf_config.intermediate_size,
            # transformers can also save the names that it uses in memory.
            router="router" if f"{prefix}router.weight" in loader.checkpoint else "router.layer",
        )

    return granite.decoder(hf_config, loader, experts)
