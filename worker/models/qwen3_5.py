"""Qwen3.5: Qwen3-Next's layers, with each projection stored apart, and either dense feed-forwards or experts in all.

Its rotary embedding has three positions for a token. They are equal in text, which makes it the plain one.
"""

from .decoder import Decoder
from .hf_config import HFConfig
from .layers.feed_forward import DenseFeedForward
from .loader import Loader
from .qwen3_next import build_hybrid, mixture


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    return build_hybrid(hf_config, loader, lambda _, prefix: DenseFeedForward(loader, prefix), by_key_head=False)


def build_moe(hf_config: HFConfig, loader: Loader) -> Decoder:
    return build_hybrid(
        hf_config, loader, lambda _, prefix: mixture(hf_config, loader, prefix, renormalize=True), by_key_head=False
    )
