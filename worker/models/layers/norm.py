"""RMS norms: of the residual stream, and of each query and key head."""

import torch
from torch import Tensor

from ...ops import AttentionShape
from ..loader import Loader


class RMSNorm:
    """The norm of the residual stream, fused with the addition that comes before it."""

    def __init__(self, loader: Loader, prefix: str) -> None:
        self._ops, self._eps = loader.ops, loader.config.norm_eps
        self._weight = loader.vector(f"{prefix}weight", loader.config.hidden_size)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of the sum. All are [rows, hidden_size]."""
        return self._ops.fused_add_rms_norm(x, residual, self._weight, self._eps)


class QKNorm:
    """Normalises each query head with the weight `q_norm`, and each key head with `k_norm`."""

    def __init__(self, loader: Loader, prefix: str, shape: AttentionShape) -> None:
        self._ops, self._eps = loader.ops, loader.config.norm_eps
        q, k = (loader.vector(f"{prefix}{name}.weight", shape.head_size) for name in ("q_norm", "k_norm"))
        self._weight = torch.cat([q.expand(shape.heads, -1), k.expand(shape.kv_heads, -1)])

    def __call__(self, qkv: Tensor) -> None:
        """In place. qkv: [rows, (heads + 2 * kv_heads) * head_size]"""
        self._ops.qk_norm(qkv, self._weight, self._eps)
