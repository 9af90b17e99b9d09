"""Feeds whole sequences to a paged attention in ragged steps, over shuffled blocks."""

import random

import torch

from tests.worker.ops.reference import blocks_for
from tokenyard.protocol.blocks import BLOCK_SIZE
from tokenyard.worker.ops import AttentionMetadata


def rotations_for(positions, head_size):
    angles = torch.outer(torch.arange(positions), 10_000 ** -(torch.arange(0, head_size, 2) / head_size))
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def attend_in_steps(ops, shape, sequences, window, seed, chunk_sizes=(1, 1, 2, 7, 16, 33, 70)):
    """The attention output of each sequence of qkv rows, in the last layer. `seed` decides how they are cut up."""
    chance = random.Random(seed)
    longest = max(map(len, sequences))
    width = blocks_for(longest)
    shuffled = chance.sample(range(len(sequences) * width), len(sequences) * width)
    tables = torch.tensor(shuffled, dtype=torch.int32).view(len(sequences), width)
    kv = ops.paged_attention(shape, len(shuffled))
    kv.keys.fill_(torch.nan)  # what has not been stored must not be used
    kv.values.fill_(torch.nan)
    rotations = rotations_for(longest, shape.head_size).to(ops.device)

    outputs = [[] for _ in sequences]
    while spans := _next_spans(sequences, outputs, chance, chunk_sizes):
        rows, tiles = [], []
        for slot, span in spans:
            tiles += range(len(rows), len(rows) + len(span), kv.tile_tokens)
            rows += [(position, slot, tables[slot, position // BLOCK_SIZE]) for position in span]
        columns = [torch.tensor(each, dtype=torch.int32) for each in (*zip(*rows, strict=True), [*tiles, len(rows)])]
        singles = sum(len(span) == 1 for _, span in spans)
        batch = AttentionMetadata(*(each.to(ops.device) for each in columns), singles, tables.to(ops.device))
        qkv = torch.stack([sequences[slot][position] for position, slot, _ in rows]).to(ops.device, ops.dtype)
        kv.rotate_and_store(shape.layers - 1, qkv, rotations, batch)
        for (_, slot, _), out in zip(rows, kv.attend(shape.layers - 1, qkv, batch, window).cpu(), strict=True):
            outputs[slot].append(out)
    return [torch.stack(each) for each in outputs]


def _next_spans(sequences, outputs, chance, chunk_sizes):
    spans = [
        (slot, range(len(done), min(len(done) + chance.choice(chunk_sizes), len(sequence))))
        for slot, (sequence, done) in enumerate(zip(sequences, outputs, strict=True))
        if len(done) < len(sequence)
    ]
    return sorted(spans, key=lambda each: len(each[1]))
