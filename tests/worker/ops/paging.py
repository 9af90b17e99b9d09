"""Feeds whole sequences to a paged attention in ragged steps, over shuffled blocks."""

import random

import numpy as np
import torch

from tests.worker.ops.reference import blocks_for
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.worker.ops import AttentionMetadata


def cos_sin_cache_for(positions, head_size):
    angles = torch.outer(torch.arange(positions), 10_000 ** -(torch.arange(0, head_size, 2) / head_size))
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def planned(ops, attention, positions, req_indices, block_tables, counts):
    positions, req_indices, block_tables, counts = (
        np.array(each, np.int32) for each in (positions, req_indices, block_tables, counts)
    )
    return AttentionMetadata(
        *map(ops.upload, [positions, req_indices, block_tables, attention.plan(counts, positions)])
    )


def attend_in_steps(
    ops, shape, sequences, window, seed, chunk_sizes=(1, 1, 2, 7, 16, 33, 70), rotary_size=None, spoil=False, **options
):
    """The attention output of each sequence of qkv rows, in the second of two layers. `seed` decides the chunks.

    With `spoil`, blocks that have left the window are filled with NaN. `options` are those of `attend`.
    """
    rng = random.Random(seed)
    longest = max(map(len, sequences))
    width = blocks_for(longest)
    shuffled = rng.sample(range(len(sequences) * width), len(sequences) * width)
    block_tables = np.reshape(shuffled, (len(sequences), width))
    attention, kv = ops.paged_attention(shape), ops.empty_kv(2, len(shuffled), shape.kv_heads, shape.head_size)
    nan = torch.nan if kv.keys.is_floating_point() else 0x7F
    kv.keys[:] = kv.values[:] = nan  # what has not been stored must not be used
    cos_sin_cache = cos_sin_cache_for(longest, rotary_size or shape.head_size).to(ops.device)

    outputs = [[] for _ in sequences]
    while spans := _next_spans(sequences, outputs, rng, chunk_sizes):
        for req_index, span in spans if spoil else ():
            left = block_tables[req_index, : max(span.start + 1 - window, 0) // BLOCK_SIZE].tolist()
            kv.keys[1, left] = kv.values[1, left] = nan
        rows = [(position, req_index) for req_index, span in spans for position in span]
        metadata = planned(ops, attention, *zip(*rows, strict=True), block_tables, [len(span) for _, span in spans])
        qkv = torch.stack([sequences[req_index][position] for position, req_index in rows]).to(ops.device, ops.dtype)
        attention.rotate_and_store(qkv, cos_sin_cache, kv.layers[1], metadata)
        attended = attention.attend(qkv, kv.layers[1], metadata, window, **options).cpu()
        for (_, req_index), out in zip(rows, attended, strict=True):
            outputs[req_index].append(out)
    return [torch.stack(each) for each in outputs]


def _next_spans(sequences, outputs, rng, chunk_sizes):
    """The next step's chunk of each unfinished sequence, as its index and positions."""
    return [
        (req_index, range(len(done), min(len(done) + rng.choice(chunk_sizes), len(sequence))))
        for req_index, (sequence, done) in enumerate(zip(sequences, outputs, strict=True))
        if len(done) < len(sequence)
    ]
