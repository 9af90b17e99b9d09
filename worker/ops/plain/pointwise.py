"""Norms, gates, the soft cap and log-softmax, as `Ops` describes them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..experts import OAI_ALPHA, OAI_LIMIT, Activation


def widened(x: Tensor) -> Tensor:
    """`x` in the type to compute in: float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = widened(x)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    residual.copy_(total := widened(x) + residual)
    return rms_norm(total, weight, eps).to(x.dtype)


def qk_norm(qkv: Tensor, weight: Tensor, eps: float) -> None:
    heads = qkv.view(qkv.shape[0], -1, weight.shape[1])[:, : len(weight)]
    heads.copy_(rms_norm(heads, weight, eps))


def act_and_mul(x: Tensor, activation: Activation) -> Tensor:
    gates, ups = widened(x).chunk(2, dim=-1)
    match activation:
        case "silu":
            gates = F.silu(gates)
        case "gelu_tanh":
            gates = F.gelu(gates, approximate="tanh")
        case "swiglu_oai":
            gates = gates.clamp(max=OAI_LIMIT)
            gates, ups = gates * (OAI_ALPHA * gates).sigmoid(), ups.clamp(-OAI_LIMIT, OAI_LIMIT) + 1
    return (gates * ups).to(x.dtype)


def sigmoid_gate(x: Tensor, gates: Tensor) -> None:
    x.copy_(widened(x) * widened(gates).sigmoid())


def soft_cap(x: Tensor, cap: float) -> None:
    x.copy_((widened(x) / cap).tanh() * cap)


def log_softmax(logits: Tensor) -> Tensor:
    return torch.log_softmax(logits, dim=1, out=logits)
