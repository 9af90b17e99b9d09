"""Feeds whole sequences to a paged attention in ragged steps, over shuffled blocks."""

import random

import torch

from tests.worker.ops.reference import blocks_for
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.worker.ops import AttentionMetadata


def cos_sin_cache_for(positions, head_size):
    angles = torch.outer(torch.arange(positions), 10_000 ** -(torch.arange(0, head_size, 2) / head_size))
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def attend_in_steps(ops, shape, sequences, window, seed, chunk_sizes=(1, 1, 2, 7, 16, 33, 70)):
    """The attention output of each sequence of qkv rows, in the second of two layers. `seed` decides the chunks."""
    rng = random.Random(seed)
    longest = max(map(len, sequences))
    width = blocks_for(longest)
    shuffled = rng.sample(range(len(sequences) * width), len(sequences) * width)
    block_tables = torch.tensor(shuffled, dtype=torch.int32).view(len(sequences), width)
    attention, kv = ops.paged_attention(shape), ops.empty_kv(2, len(shuffled), shape.kv_heads, shape.head_size)
    kv.keys.fill_(torch.nan)  # what has not been stored must not be used
    kv.values.fill_(torch.nan)
    cos_sin_cache = cos_sin_cache_for(longest, shape.head_size).to(ops.device)

    outputs = [[] for _ in sequences]
    while spans := _next_spans(sequences, outputs, rng, chunk_sizes):
        rows, tiles = [], []
        for req_index, span in spans:
            tiles += range(len(rows), len(rows) + len(span), attention.tile_tokens)
            rows += [(position, req_index, block_tables[req_index, position // BLOCK_SIZE]) for position in span]
        columns = [torch.tensor(each, dtype=torch.int32) for each in (*zip(*rows, strict=True), [*tiles, len(rows)])]
        num_decodes = sum(len(span) == 1 for _, span in spans)
        metadata = AttentionMetadata(
            *(each.to(ops.device) for each in columns), num_decodes, block_tables.to(ops.device)
        )
        qkv = torch.stack([sequences[req_index][position] for position, req_index, _ in rows]).to(ops.device, ops.dtype)
        attention.rotate_and_store(qkv, cos_sin_cache, kv.layers[1], metadata)
        attended = attention.attend(qkv, kv.layers[1], metadata, window).cpu()
        for (_, req_index, _), out in zip(rows, attended, strict=True):
            outputs[req_index].append(out)
    return [torch.stack(each) for each in outputs]


def _next_spans(sequences, outputs, rng, chunk_sizes):
    """The next step's chunk of each unfinished sequence, as its index and positions, shortest first."""
    spans = [
        (req_index, range(len(done), min(len(done) + rng.choice(chunk_sizes), len(sequence))))
        for req_index, (sequence, done) in enumerate(zip(sequences, outputs, strict=True))
        if len(done) < len(sequence)
    ]
    return sorted(spans, key=lambda each: len(each[1]))
