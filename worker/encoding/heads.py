"""What turns a module's output into one row for each passage: sentence-transformers' pipeline, or a classifier."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from ...protocol.checkpoint import read_json
from ...protocol.errors import SetupError
from ..models.weights import Weights

Head: TypeAlias = Callable[[Any, Tensor], Tensor]
"""The module's output and the mask [passages, tokens] -> [passages, dimensions], in float32. Padding comes last."""

_Pool: TypeAlias = Callable[[Tensor, Tensor], Tensor]
_Layer: TypeAlias = Callable[[Tensor], Tensor]


def _weighted_mean(hidden: Tensor, weights: Tensor) -> Tensor:
    return (hidden * weights).sum(1) / weights.sum(1)


# Each takes [passages, tokens, width] and a mask [passages, tokens, 1].
POOLINGS: dict[str, _Pool] = {
    "cls": lambda hidden, mask: hidden[:, 0],
    "max": lambda hidden, mask: hidden.masked_fill(~mask, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda hidden, mask: _weighted_mean(hidden, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda hidden, mask: _weighted_mean(hidden, mask * mask.cumsum(1)),
    "lasttoken": lambda hidden, mask: hidden.take_along_dim(mask.sum(1, keepdim=True) - 1, dim=1)[:, 0],
}
_OLDER_KEYS = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
_ACTIVATIONS: dict[str, _Layer] = {"Identity": lambda x: x, "Tanh": torch.tanh, "ReLU": F.relu, "GELU": F.gelu}


class _Module(Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """Its class. The library has moved them between versions, and a repository may bring its own."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Dense(Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False


def classifier_head(output: Any, mask: Tensor) -> Tensor:
    logits: Tensor = output.logits
    return logits.float()


def read_embedding_head(folder: Path, device: torch.device) -> Head:
    path = folder / "modules.json"
    modules = read_json(path, list[_Module])
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0].path or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise SetupError(
            f"{path} has the modules {', '.join(kinds)}. Supported: a Transformer in the top folder, then Pooling, "
            "then any of Dense and Normalize."
        )
    pools = _read_pools(folder / modules[1].path / "config.json")
    layers = [_read_dense(folder / each.path, device) if each.kind == "Dense" else F.normalize for each in modules[2:]]

    def head(output: Any, mask: Tensor) -> Tensor:
        rows = torch.cat([pool(output.last_hidden_state.float(), mask[:, :, None]) for pool in pools], dim=1)
        for layer in layers:
            rows = layer(rows)
        return rows

    return head


def _read_pools(path: Path) -> list[_Pool]:
    fields = read_json(path, dict[str, Any])
    older = [mode for mode, key in zip(POOLINGS, _OLDER_KEYS, strict=True) if fields.get(f"pooling_mode_{key}")]
    modes = fields.get("pooling_mode") or older or "mean"
    modes = list(map(str, modes if isinstance(modes, list) else [modes]))
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise SetupError(f"{path} has the pooling_mode {unknown[0]!r}. Supported: {', '.join(POOLINGS)}.")
    if not fields.get("include_prompt", True):
        raise SetupError(f"{path} sets include_prompt to false, but a request cannot say where its prompt ends.")
    return [POOLINGS[mode] for mode in modes]


def _read_dense(folder: Path, device: torch.device) -> _Layer:
    path = folder / "config.json"
    dense, weights = read_json(path, _Dense), Weights(folder)
    activation = _ACTIVATIONS.get(dense.activation_function.rpartition(".")[2])
    if activation is None or dense.use_residual:
        feature = "use_residual" if dense.use_residual else dense.activation_function
        raise SetupError(f"{path} asks for {feature}. Supported: a plain layer, with {', '.join(_ACTIVATIONS)}.")
    weight = weights.read("linear.weight", (dense.out_features, dense.in_features)).to(device, torch.float32)
    bias = weights.read("linear.bias", (dense.out_features,)).to(weight) if dense.bias else None
    return lambda rows: activation(F.linear(rows, weight, bias))
