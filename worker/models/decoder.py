"""The Llama-style decoder that all the families in `config` share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import AttentionMetadata, Linear, Ops, PagedAttention
from .checkpoint import Checkpoint
from .config import ModelConfig
from .tensor_parallel import TPGroup

MATRIX_ENDINGS = ("_proj.weight", "embed_tokens.weight", "lm_head.weight")
"""The names of all the matrices that the decoder reads end in one of these."""


class _Loader:
    """Reads this rank's part of each tensor, and hands it to the device."""

    def __init__(self, config: ModelConfig, weights: Checkpoint, ops: Ops, shard: TPGroup) -> None:
        self.config, self.weights, self.ops, self.shard = config, weights, ops, shard

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(f"{name}.weight", (size,)).to(self.ops.device, self.ops.dtype)

    def widening(self, items: dict[str, int], width: int, bias: bool) -> Linear:
        """Several projections of the hidden state as one matrix, split among the ranks by output."""

        def stack(suffix: str, *inputs: int) -> Tensor:
            parts = [
                self.weights.read(f"{name}.{suffix}", (count * width, *inputs), self.shard.part(count, width))
                for name, count in items.items()
            ]
            return torch.cat(parts)

        return self.ops.matrix(stack("weight", self.config.hidden_size), stack("bias") if bias else None)

    def narrowing(self, name: str, count: int, width: int, bias: bool) -> Linear:
        """A projection back to the hidden state, split by input. The ranks' results add up, so one holds the bias."""
        hidden = self.config.hidden_size
        weight = self.weights.read(f"{name}.weight", (hidden, count * width), columns=self.shard.part(count, width))
        holds_bias = bias and self.shard.rank == 0
        return self.ops.matrix(weight, self.weights.read(f"{name}.bias", (hidden,)) if holds_bias else None)

    def vocabulary(self, name: str, tokens: range) -> Linear:
        """The rows of these tokens, with zeros for any past the end."""
        shape = self.config.vocab_size, self.config.hidden_size
        weight = self.weights.read(f"{name}.weight", shape, slice(tokens.start, min(tokens.stop, shape[0])))
        missing = len(tokens) - len(weight)
        return self.ops.matrix(F.pad(weight, (0, 0, 0, missing)) if missing else weight)


class _Layer:
    def __init__(self, load: _Loader, index: int) -> None:
        config, traits, name = load.config, load.config.traits, f"model.layers.{index}"
        self._ops, self._shard, self._eps = load.ops, load.shard, config.norm_eps
        self._index, self._window = index, config.window(index)

        attention, size = f"{name}.self_attn", config.head_size
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        self._attention_norm = load.vector(f"{name}.input_layernorm", config.hidden_size)
        self._qkv = load.widening({f"{attention}.{x}_proj": heads[x] for x in "qkv"}, size, traits.qkv_bias)
        self._output = load.narrowing(f"{attention}.o_proj", config.heads, size, traits.output_bias)
        self._head_norms = None
        if traits.head_norms:
            shape = load.shard.attention_shape(config.layers, config.heads, config.kv_heads, config.head_size)
            q, k = (load.vector(f"{attention}.{x}_norm", size) for x in "qk")
            self._head_norms = torch.cat([q.expand(shape.heads, size), k.expand(shape.kv_heads, size)])

        mlp, width = f"{name}.mlp", config.intermediate_size
        self._mlp_norm = load.vector(f"{name}.post_attention_layernorm", config.hidden_size)
        self._gate_and_up = load.widening({f"{mlp}.gate_proj": width, f"{mlp}.up_proj": width}, 1, traits.mlp_bias)
        self._down = load.narrowing(f"{mlp}.down_proj", width, 1, traits.mlp_bias)

    def __call__(
        self, x: Tensor, residual: Tensor, batch: AttentionMetadata, rotations: Tensor, kv: PagedAttention
    ) -> Tensor:
        """Takes and returns an update that has yet to be added to `residual`."""
        ops, eps = self._ops, self._eps
        qkv = self._qkv(ops.add_norm(x, residual, self._attention_norm, eps))
        if self._head_norms is not None:
            ops.norm_heads(qkv, self._head_norms, eps)
        kv.rotate_and_store(self._index, qkv, rotations, batch)
        x = self._shard.sum(self._output(kv.attend(self._index, qkv, batch, self._window)))
        x = self._gate_and_up(ops.add_norm(x, residual, self._mlp_norm, eps))
        return self._shard.sum(self._down(ops.gate(x)))


class Decoder:
    def __init__(self, config: ModelConfig, weights: Checkpoint, ops: Ops, shard: TPGroup) -> None:
        self.config, self.ops, self.shard = config, ops, shard
        self.attention_shape = shard.attention_shape(config.layers, config.heads, config.kv_heads, config.head_size)
        load = _Loader(config, weights, ops, shard)
        share = -(-config.vocab_size // shard.ranks)
        self._tokens = range(shard.rank * share, (shard.rank + 1) * share)
        # The largest come first, so that their passing copies do not come on top of the whole model.
        self._embedding = load.vocabulary("model.embed_tokens", self._tokens)
        self._head = self._embedding if config.tied else load.vocabulary("lm_head", self._tokens)
        self._layers = [_Layer(load, index) for index in range(config.layers)]
        self._norm = load.vector("model.norm", config.hidden_size)

    def __call__(self, tokens: Tensor, batch: AttentionMetadata, rotations: Tensor, kv: PagedAttention) -> Tensor:
        """[rows] -> [rows, hidden_size]"""
        x = self.shard.sum(self._embedding.lookup(tokens - self._tokens.start))
        residual = torch.zeros_like(x)
        for layer in self._layers:
            x = layer(x, residual, batch, rotations, kv)
        return self.ops.add_norm(x, residual, self._norm, self.config.norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden_size] -> [rows, vocab_size], in float32"""
        return self.shard.join(self._head(hidden), dim=1)[:, : self.config.vocab_size].float().contiguous()
