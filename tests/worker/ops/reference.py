"""The operations in plain torch, one row at a time and in float64. Every device is held to these."""

import torch
import torch.nn.functional as F

from tokenyard.protocol.blocks import BLOCK_SIZE


def stored(weight, dtype):
    """The numbers that a linear layer multiplies by if it holds `weight` in this type."""
    if dtype != torch.int8:
        return weight.to(dtype).float()
    groups = weight.float().split(32, dim=1)
    steps = [(group.abs().amax(1, keepdim=True) / 127).bfloat16().float() for group in groups]
    return torch.cat([(group / step).round() * step for group, step in zip(groups, steps, strict=True)], dim=1)


def linear(x, weight, bias=None):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double())


def rms_norm(x, weight, eps):
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.double()


def silu_and_mul(x):
    gates, ups = x.double().chunk(2, dim=-1)
    return F.silu(gates) * ups


def rotate(heads, cos_sin_cache):
    """Applies the rotary embedding. heads: [tokens, heads, head_size], from position 0 on."""
    cosines, sines = cos_sin_cache[: len(heads), :, None].double().unbind(1)
    xs, ys = heads.double().chunk(2, dim=-1)
    return torch.cat([xs * cosines - ys * sines, ys * cosines + xs * sines], dim=-1)


def attention(qkv, shape, cos_sin_cache, window):
    """One whole sequence, with no paging: [tokens, (heads + 2 * kv_heads) * head_size] -> [tokens, heads * size]"""
    heads = qkv.double().view(len(qkv), -1, shape.head_size)
    queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    parts = (each.transpose(0, 1) for each in (rotate(queries, cos_sin_cache), rotate(keys, cos_sin_cache), values))
    out = F.scaled_dot_product_attention(*parts, attn_mask=(distance >= 0) & (distance < window), enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def distribution(logits, temperature, top_k, top_p, min_p):
    """The probabilities that top-k, top-p and min-p leave, found by sorting."""
    probabilities = (logits.double() / temperature).softmax(0)
    ranked = probabilities.sort(descending=True).values[: int(top_k)]
    before = (ranked.cumsum(0) - ranked) / ranked.sum()
    least = max(ranked[before < top_p][-1] if top_p else ranked[0], min_p * ranked[0])
    kept = probabilities * (probabilities >= least)
    return kept / kept.sum()


def blocks_for(tokens):
    return -(-tokens // BLOCK_SIZE)
