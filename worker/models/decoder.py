"""A whole native model: the embedding, the layers that its family gives it, a last norm and the output layer."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .batch import ForwardBatch
from .layers.attention import Attention
from .layers.embedding import VocabParallelEmbedding
from .layers.norm import RMSNorm
from .loader import Loader

MATRIX_ENDINGS = ("_proj.weight", "embed_tokens.weight", "lm_head.weight")
"""The names of all the matrices that a native model reads end in one of these."""


class Layer(Protocol):
    """What a decoder needs of a layer. Most families use `DecoderLayer`, but a family may write its own."""

    @property
    def mixer(self) -> Attention:
        """The part that mixes tokens, and so declares what the layer keeps in the KV cache."""

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        """Runs the layer on the hidden state `x + residual`, and returns the new `x`.

        `residual` changes in place. The last addition is left to the next norm, which does both in one kernel.
        """


class Decoder:
    """One rank's share of a decoder-only model. It holds weights, and nothing of any sequence."""

    def __init__(self, loader: Loader, build_layer: Callable[[int, str], Layer]) -> None:
        """`build_layer` takes a layer's number, and the prefix of its tensors' names."""
        self.config, self.ops, self.tp = loader.config, loader.ops, loader.tp
        # The largest come first, so that their temporary copies do not come on top of the whole model.
        self._embedding = VocabParallelEmbedding(loader, "model.embed_tokens")
        self._head = self._embedding if self.config.tied else VocabParallelEmbedding(loader, "lm_head")
        self._layers = [build_layer(index, f"model.layers.{index}.") for index in range(self.config.layers)]
        self._norm = RMSNorm(loader, "model.norm.")
        self.mixers = [layer.mixer for layer in self._layers]

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """The last hidden states: [rows, hidden_size]"""
        x = self._embedding(batch)
        residual = torch.zeros_like(x)
        for layer in self._layers:
            x = layer(x, residual, batch)
        return self._norm(x, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden_size] -> [rows, vocab_size], in the activations' type"""
        return self._head.logits(hidden)
