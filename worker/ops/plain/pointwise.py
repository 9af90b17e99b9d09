"""Norms, the gated activation and log-softmax, as `Ops` describes them."""

import torch
import torch.nn.functional as F
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """`x` in the type to compute in: float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = widened(x)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    residual.copy_(total := widened(x) + residual)
    return rms_norm(total, weight, eps).to(x.dtype)


def qk_norm(qkv: Tensor, weight: Tensor, eps: float) -> None:
    heads = qkv.view(qkv.shape[0], -1, weight.shape[1])[:, : len(weight)]
    heads.copy_(rms_norm(heads, weight, eps))


def silu_and_mul(x: Tensor) -> Tensor:
    gates, ups = widened(x).chunk(2, dim=-1)
    return (F.silu(gates) * ups).to(x.dtype)


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(dim=1)
