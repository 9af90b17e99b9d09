"""Heads turn a module's output into one row for each input: sentence-transformers' pipeline, or a classifier."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from ...protocol.checkpoint import read_json, read_settings
from ...protocol.errors import SetupError
from ...protocol.pipeline import SavedPipeline
from ..models.checkpoint import Checkpoint

Head: TypeAlias = Callable[[Any, Tensor, Tensor], Tensor]
"""Takes the module's output, the mask [inputs, tokens], in which padding comes last, and each input's
`skips_normalize` [inputs]. Gives [inputs, dimensions], in float32."""

_Pool: TypeAlias = Callable[[Tensor, Tensor], Tensor]
_Layer: TypeAlias = Callable[[Tensor], Tensor]


def _weighted_mean(hidden: Tensor, weights: Tensor) -> Tensor:
    return (hidden * weights).sum(1) / weights.sum(1)


# Each takes [inputs, tokens, width] and a mask [inputs, tokens, 1].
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


_POOLED = "sentence_embedding"  # the library's name for what Pooling gives


class _Wiring(Struct, kw_only=True):
    """Which of the earlier modules' outputs a sentence-transformers module reads, and which it writes."""

    module_input_name: str = _POOLED
    module_output_name: str | None = None


class _Dense(_Wiring):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def classifier_head(output: Any, mask: Tensor, skips_normalize: Tensor) -> Tensor:
    """The `Head` of a reranker, whose module gives logits already."""
    logits: Tensor = output.logits
    return logits.float()


def read_embedding_head(folder: Path, pipeline: SavedPipeline, device: torch.device) -> Head:
    """Builds the `Head` of an embedder from its Pooling, Dense and Normalize modules."""
    pooling, *modules = pipeline.modules
    pools = _read_pools(folder / pooling.path / "config.json")
    layers = []
    for module in modules:
        _check_wiring(folder / module.path / "config.json")
        layers.append(_read_dense(folder / module.path, device) if module.kind == "Dense" else F.normalize)
    closing = layers.pop() if modules and modules[-1].kind == "Normalize" else None

    def head(output: Any, mask: Tensor, skips_normalize: Tensor) -> Tensor:
        rows = torch.cat([pool(output.last_hidden_state.float(), mask[:, :, None]) for pool in pools], dim=1)
        for layer in layers:
            rows = layer(rows)
        if closing:
            rows = torch.where(skips_normalize[:, None], rows, closing(rows))
        return rows[:, : pipeline.config.truncate_dim]

    return head


def _check_wiring(path: Path) -> None:
    """Refuses a module that works on anything but the pooled vector."""
    wiring = read_settings(path, _Wiring)
    if other := {wiring.module_input_name, wiring.module_output_name or _POOLED} - {_POOLED}:
        raise SetupError(f"{path} has its module work on {min(other)}. Supported: {_POOLED}.")


def _read_pools(path: Path) -> list[_Pool]:
    """The poolings that a Pooling module's config asks for, in either spelling. Their results are concatenated."""
    fields = read_json(path, dict[str, Any])
    older = [mode for mode, key in zip(POOLINGS, _OLDER_KEYS, strict=True) if fields.get(f"pooling_mode_{key}")]
    modes = fields.get("pooling_mode") or older or "mean"
    modes = list(map(str, modes if isinstance(modes, list) else [modes]))
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise SetupError(f"{path} has the pooling_mode {unknown[0]!r}. Supported: {', '.join(POOLINGS)}.")
    if not fields.get("include_prompt", True):
        raise SetupError(f"{path} sets include_prompt to false. Only pooling over all of the tokens is supported.")
    return [POOLINGS[mode] for mode in modes]


def _read_dense(folder: Path, device: torch.device) -> _Layer:
    path = folder / "config.json"
    dense, checkpoint = read_json(path, _Dense), Checkpoint(folder)
    package, _, name = dense.activation_function.rpartition(".")
    activation = _ACTIVATIONS.get(name) if package.startswith("torch.") else None
    if activation is None or dense.use_residual:
        feature = "use_residual" if dense.use_residual else dense.activation_function
        raise SetupError(
            f"{path} asks for {feature}. Supported: a plain layer, with torch's {', '.join(_ACTIVATIONS)}."
        )
    weight = checkpoint.read("linear.weight", (dense.out_features, dense.in_features)).to(device, torch.float32)
    bias = checkpoint.read("linear.bias", (dense.out_features,)).to(weight) if dense.bias else None
    checkpoint.report_unread()
    return lambda rows: activation(F.linear(rows, weight, bias))
