"""A whole native model: the embedding, the layers that its family gives it, a last norm and the output layer."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ..ops.lora import LoraBatch
from .batch import ForwardBatch
from .layers.embedding import VocabParallelEmbedding
from .layers.norm import RMSNorm
from .loader import Loader
from .mixer import Mixer

MATRIX_ENDINGS = (
    *("_proj.weight", "_proj_with_mqa.weight", "embed_tokens.weight", "lm_head.weight"),
    *("_proj", "_linear.weight", ".w1.weight", ".w2.weight", ".w3.weight"),  # experts
    *("_per_layer.weight", "_projection.weight", "_input_gate.weight"),  # per-layer inputs
    *(f".in_proj_{name}.weight" for name in ("qkv", "z", "b", "a", "qkvz", "ba")),  # gated delta layers
    "shared_expert_gate.weight",
)
"""The names of all the matrices that a native model reads, but for its routers, end in one of these."""


class Layer(Protocol):
    """What a decoder needs of a layer. Most families use `DecoderLayer`, but a family may write its own."""

    @property
    def mixer(self) -> Mixer:
        """The part that mixes tokens, and so declares what the layer keeps in the KV cache."""

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        """Runs the layer on the hidden state `x + residual`, and returns the new `x`.

        `residual` changes in place. The last addition is left to the next norm, which does both in one kernel.
        """


class Decoder:
    """One rank's share of a decoder-only model. It holds weights, and nothing of any sequence."""

    def __init__(
        self,
        loader: Loader,
        build_layer: Callable[[int, str], Layer],
        *,
        embedding_scale: float = 1,
        norm: RMSNorm | None = None,
        logit_cap: float | None = None,
        per_layer_inputs: Callable[[Tensor, ForwardBatch], Tensor] | None = None,
    ) -> None:
        """`build_layer` takes a layer's number, and the prefix of its tensors' names.

        `norm` is the last norm, if it is not a plain one. `per_layer_inputs` takes the embedded tokens, and gives
        `ForwardBatch.per_layer_inputs`.
        """
        config = loader.config
        self.config, self.ops, self.tp, self.lora_sites = config, loader.ops, loader.tp, loader.lora_sites
        # The largest come first, so that their temporary copies do not come on top of the whole model.
        self._embedding = self._head = VocabParallelEmbedding(
            loader, f"{config.prefix}embed_tokens", config.hidden_size, is_head=config.tied
        )
        if not config.tied:
            self._head = VocabParallelEmbedding(
                loader, config.head_name, config.hidden_size, is_lookup=False, is_head=True
            )
        prefix = config.prefix + config.layers_name
        self._layers = [build_layer(index, f"{prefix}.{index}.") for index in range(config.layers)]
        self._norm = norm or RMSNorm(loader, f"{config.prefix}norm.")
        self._embedding_scale, self._logit_cap, self._per_layer_inputs = embedding_scale, logit_cap, per_layer_inputs
        self.mixers = [layer.mixer for layer in self._layers]

    def cos_sin_caches(self, positions: int) -> dict[int, Tensor]:
        """Makes `ForwardBatch.cos_sin_caches`. Layers with the same rotary embedding share a tensor."""
        rotaries = {layer: mixer.rotary for layer, mixer in enumerate(self.mixers) if mixer.rotary}
        caches = {each: each.cos_sin_cache(positions).to(self.ops.device) for each in dict.fromkeys(rotaries.values())}
        return {layer: caches[rotary] for layer, rotary in rotaries.items()}

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """The last hidden states: [rows, hidden_size]"""
        x = self._embedding(batch)
        if self._embedding_scale != 1:
            x.mul_(self._embedding_scale)
        from_tower = iter(batch.images.embeddings if batch.images else ())
        if batch.images:
            x.masked_fill_(batch.images.is_image, 0).add_(next(from_tower))
        if self._per_layer_inputs:
            batch = batch._replace(per_layer_inputs=self._per_layer_inputs(x, batch))
        residual = torch.zeros_like(x)
        for layer in self._layers:
            x = layer(x, residual, batch)
            if (deepstack := next(from_tower, None)) is not None:
                x.add_(deepstack)
        return self._norm(x, residual)

    def logits(self, hidden: Tensor, lora: LoraBatch | None = None) -> Tensor:
        """[rows, hidden_size] -> [rows, vocab_size], in the activations' type"""
        logits = self._head.logits(hidden, lora)
        if self._logit_cap:
            self.ops.soft_cap(logits, self._logit_cap)
        return logits
