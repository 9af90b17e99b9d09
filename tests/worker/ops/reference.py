"""What every device's kernels are held to: the product's own plain operations, in float64.

Attention and the cuts of sampling are also written here in other ways, which the plain ones are held to in turn.
"""

import torch
import torch.nn.functional as F

from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.worker.ops.plain import pointwise
from tokenyard.worker.ops.plain.attention import rotate
from tokenyard.worker.ops.plain.linear import PlainLinear


def stored(weight, dtype):
    """The numbers that a linear layer multiplies by if it holds `weight` in this type."""
    if dtype != torch.int8:
        return weight.to(dtype).float()
    groups = weight.float().split(32, dim=1)
    steps = [(group.abs().amax(1, keepdim=True) / 127).bfloat16().float() for group in groups]
    return torch.cat([(group / step).round() * step for group, step in zip(groups, steps, strict=True)], dim=1)


def linear(x, weight, bias=None):
    return PlainLinear(weight, bias, x.device, torch.float64)(x.double())


def rms_norm(x, weight, eps):
    return pointwise.rms_norm(x.double(), weight.double(), eps)


def act_and_mul(x, activation):
    return pointwise.act_and_mul(x.double(), activation)


def attention(qkv, shape, cos_sin_cache, window, scale=None, sinks=None):
    """One whole sequence, with no paging: [tokens, (heads + 2 * kv_heads) * head_size] -> [tokens, heads * size]"""
    heads = qkv.double().view(len(qkv), -1, shape.head_size)
    queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    queries, keys = (rotate(each, cos_sin_cache[: len(qkv)]) for each in (queries, keys))
    mask = torch.where((distance >= 0) & (distance < window), 0, -torch.inf).double().expand(shape.heads, -1, -1)
    if sinks is not None:  # a sink is a key and a value of zeros, with its logit in the mask
        keys, values = (F.pad(each, (0, 0, 0, 0, 0, 1)) for each in (keys, values))
        mask = torch.cat([mask, sinks.cpu().double()[:, None, None].expand(-1, len(qkv), 1)], dim=2)
    parts = (each.transpose(0, 1) for each in (queries, keys, values))
    out = F.scaled_dot_product_attention(*parts, attn_mask=mask, scale=scale, enable_gqa=True)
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
