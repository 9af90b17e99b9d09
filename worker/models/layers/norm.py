"""RMS norms: of the hidden state, and of each attention head."""

import torch
from torch import Tensor

from ...ops import AttentionShape
from ..loader import Loader


class RMSNorm:
    """x / rms(x) * (weight + offset) * scale. The weight has `size` numbers, or the hidden size's.

    Folding a multiplier that follows the norm into `scale` saves a kernel.
    """

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        *,
        offset: float = 0,
        scale: float = 1,
        size: int | None = None,
        eps: float | None = None,
        name: str = "weight",
    ) -> None:
        self._ops, self._eps = loader.ops, loader.config.norm_eps if eps is None else eps
        self._weight = _read_weight(loader, prefix + name, size or loader.config.hidden_size, offset, scale)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The norm of each row of `x`. Given a `residual`, it adds `x` to that in place, and normalises the sum."""
        if residual is None:
            return self._ops.rms_norm(x, self._weight, self._eps)
        return self._ops.fused_add_rms_norm(x, residual, self._weight, self._eps)


class QKNorm:
    """Normalises each query head with the weight `q_norm`, and each of the shape's key heads with `k_norm`.

    `offset` is added to both weights. With `values`, the value heads are normalised too, with no weight.
    """

    def __init__(self, loader: Loader, prefix: str, shape: AttentionShape, offset: float, values: bool) -> None:
        self._ops, self._eps = loader.ops, loader.config.norm_eps
        weights = [
            _read_weight(loader, f"{prefix}{name}.weight", shape.head_size, offset).expand(heads, -1)
            for name, heads in (("q_norm", shape.heads), ("k_norm", shape.kv_heads))
            if heads
        ]
        if values:
            weights.append(weights[0].new_ones(shape.kv_heads, shape.head_size))
        self._weight = torch.cat(weights)

    def __call__(self, qkv: Tensor) -> None:
        """In place. qkv: [rows, (heads + 2 * kv_heads) * head_size]"""
        self._ops.qk_norm(qkv, self._weight, self._eps)


def _read_weight(loader: Loader, name: str, size: int, offset: float, scale: float = 1) -> Tensor:
    """A weight that is changed is held in float32, since bfloat16 would round most of a small one away from 1 + it."""
    weight = loader.vector(name, size)
    return weight if (offset, scale) == (0, 1) else (weight.float() + offset) * scale
