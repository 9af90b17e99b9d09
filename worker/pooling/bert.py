"""Runs the layers of BERT and its kin wholly on the CPU's own kernels, with the inputs end to end and no padding.

The embeddings before those layers and the head after them, which is where the types differ, stay transformers' own.
"""

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from ..models.transformers_module import Module
from ..ops.arrays import Ints
from ..ops.cpu import CpuOps, encoder

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")


def has_bert_layers(module: Module) -> bool:
    """Whether a module's layers are of the kind that `CpuBertLayers` can replace."""
    config = module.config
    return (
        config.model_type in MODEL_TYPES
        and config.hidden_act == "gelu"
        and not (config.is_decoder or getattr(config, "is_causal", False))
    )


class CpuBertLayers(torch.nn.Module):
    """Installs itself in place of a BERT module's layers, whose own weights are then freed."""

    def __init__(self, module: Module, ops: CpuOps) -> None:
        super().__init__()
        self._layers = [_Layer(layer, ops) for layer in module.base_model.encoder.layer]
        self._mask = torch.empty(0)
        module.base_model.encoder = self
        module.register_forward_pre_hook(self._note_padding, with_kwargs=True)

    def _note_padding(self, module: Module, args: object, inputs: dict[str, Tensor]) -> None:
        self._mask = inputs["attention_mask"].bool()

    def forward(self, padded: Tensor, **_: object) -> BaseModelOutputWithPastAndCrossAttentions:
        hidden, starts = padded[self._mask], np.cumsum([0, *self._mask.sum(1).tolist()], dtype=np.int32)
        for layer in self._layers:
            layer(hidden, starts)
        padded[self._mask] = hidden
        return BaseModelOutputWithPastAndCrossAttentions(padded)


class _Layer:
    """One BERT layer. Each bias is added by the kernel that follows its matrix product."""

    def __init__(self, layer: Module, ops: CpuOps) -> None:
        attention, inner = layer.attention.self, layer.intermediate.dense
        parts, heads = (attention.query, attention.key, attention.value), attention.num_attention_heads
        self._thread_pool = ops.thread_pool
        self._qkv = ops.linear(torch.cat([part.weight for part in parts]))
        self._qkv_bias = torch.stack([part.bias.view(heads, -1) for part in parts]).numpy()
        self._inner, self._inner_bias = ops.linear(inner.weight), inner.bias.numpy().copy()
        self._add_attended, self._add_inner = _Output(layer.attention.output, ops), _Output(layer.output, ops)

    def __call__(self, hidden: Tensor, starts: Ints) -> None:
        """Updates `hidden`, [rows, width], in place. `starts` has each input's first row, and then the end."""
        qkv, attended = self._qkv(hidden).view(-1, *self._qkv_bias.shape), torch.empty_like(hidden)
        self._thread_pool.run(encoder.attend, qkv.numpy(), self._qkv_bias, starts, attended.view_as(qkv[:, 0]).numpy())
        self._add_attended(hidden, attended)
        inner = self._inner(hidden)
        self._thread_pool.run(encoder.gelu, inner.numpy(), self._inner_bias)
        self._add_inner(hidden, inner)


class _Output:
    """Projects a sublayer's result, adds it to the hidden state, and normalises that."""

    def __init__(self, output: Module, ops: CpuOps) -> None:
        dense, norm = output.dense, output.LayerNorm
        self._thread_pool = ops.thread_pool
        self._linear = ops.linear(dense.weight)
        self._constants = *torch.stack([dense.bias, norm.weight, norm.bias]).numpy(), norm.eps

    def __call__(self, hidden: Tensor, x: Tensor) -> None:
        self._thread_pool.run(encoder.fused_add_layer_norm, hidden.numpy(), self._linear(x).numpy(), *self._constants)
