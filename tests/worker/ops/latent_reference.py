"""Latent attention as its paper has it: keys and values are made for every token, in float64."""

import torch

from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.worker.ops.plain.attention import from_cached
from tokenyard.worker.startup.self_check.latent_step import LatentStep


def layer_and_step(ops, shape, chunks):
    """Returns a random layer, a random step, and that step's exact result."""
    torch.manual_seed(0)
    expansion = torch.randn(shape.heads * (shape.plain_size + shape.value_size), shape.latent_size)
    expansion = (expansion * shape.latent_size**-0.5).to(ops.dtype)
    step = LatentStep.random(ops, shape, chunks)
    return ops.latent_attention(shape, expansion), step, _expanded(shape, expansion.double(), step)


def _expanded(shape, expansion, step):
    results, cache = [], from_cached(step.cache.cpu()).double()
    for query, position, request in zip(step.queries.cpu().double(), step.positions, step.req_indices, strict=True):
        entries = cache[step.block_tables[request].cpu()].flatten(0, 1)[: position + 1]
        latents, rotary_keys = entries.split([shape.latent_size, shape.rotary_size], dim=1)
        by_head = (latents @ expansion.T).unflatten(1, (shape.heads, -1))
        plain_keys, values = by_head.split([shape.plain_size, shape.value_size], dim=2)
        keys = torch.cat([plain_keys, rotary_keys[:, None].expand(-1, shape.heads, -1)], dim=2)
        weights = (torch.einsum("hd,khd->hk", query.view(shape.heads, -1), keys) * step.scale).softmax(1)
        results.append(torch.einsum("hk,khd->hd", weights, values).flatten())
    return torch.stack(results)


def assert_rotates_and_stores(ops, shape, tolerance, cache_tolerance):
    """Compares with complex multiplication, and sees that no other entry of the cache changes."""
    attention, step, _ = layer_and_step(ops, shape, [(1, 1), (3, 18)])
    compressed, weight = torch.randn(4, shape.cached_size).to(ops.dtype), torch.randn(shape.latent_size).to(ops.dtype)
    angles = torch.randn(18, shape.rotary_size // 2)

    def rotated(vectors):
        still, turning = vectors.double().split([vectors.shape[-1] - shape.rotary_size, shape.rotary_size], dim=-1)
        axis = -1 if shape.interleaved else -2
        pairs = torch.complex(*turning.unflatten(-1, (-1, 2) if shape.interleaved else (2, -1)).unbind(axis))
        pairs = pairs * (1j * angles[step.positions, None]).exp()
        return torch.cat([still, torch.stack([pairs.real, pairs.imag], axis).flatten(-2)], dim=-1)

    queries, entries = rotated(step.queries.cpu().view(4, shape.heads, -1)), rotated(compressed[:, None])[:, 0]
    latents, cache = entries[:, : shape.latent_size], from_cached(step.cache.cpu()).double()
    latents.copy_(torch.rms_norm(latents, [shape.latent_size], weight.double(), 1e-6))
    cache[step.block_tables.cpu()[step.req_indices, step.positions // BLOCK_SIZE], step.positions % BLOCK_SIZE] = (
        entries
    )
    inputs = (each.to(ops.device) for each in (compressed, weight, torch.stack([angles.cos(), angles.sin()], dim=1)))
    attention.rotate_and_store(step.queries, *inputs, step.cache, step.metadata(ops, attention))
    torch.testing.assert_close(step.queries.cpu().double(), queries.flatten(1), atol=tolerance, rtol=tolerance)
    stored = from_cached(step.cache.cpu()).double()
    torch.testing.assert_close(stored, cache, atol=tolerance, rtol=cache_tolerance, equal_nan=True)
