"""Runs steps on a torch model. Nothing here waits for the device, except the functions that it returns."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..protocol.generation import MAX_TOP_LOGPROBS, TokenLogprobs
from .forward import Forward
from .models.decoder import Decoder
from .ops import BLOCK_SIZE
from .pool import BlockId
from .sampler import Sampler
from .step import Chunk, Limits, Outcome, Slot, Step

SCORED_ROWS = 128
"""A prompt's logprobs are computed this many positions at a time, since each takes a row of logits."""


class TorchRunner:
    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self._decoder = decoder
        self._ops = decoder.ops
        self._forward = Forward(decoder, limits)
        self._sampler = Sampler(self._ops, limits.sequences, decoder.config.vocab_size)
        self.lookahead = self._ops.lookahead
        # A block on the wire, whatever the sharding: keys and values, by layer and head.
        self._block_shape = 2, decoder.config.layers, decoder.config.kv_heads, BLOCK_SIZE, decoder.config.head_size
        self.block_bytes = torch.Size(self._block_shape).numel() * self._ops.dtype.itemsize

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], Outcome]:
        for join in step.joins:
            self._forward.join(join)
            self._sampler.join(join)
        chunks = sorted(step.chunks, key=lambda chunk: chunk.end - chunk.start)
        hidden = self._forward(chunks)
        spans = list(zip(chunks, accumulate(chunk.end - chunk.start for chunk in chunks), strict=True))
        scores = {chunk.slot: self._score(chunk, hidden[:end]) for chunk, end in spans if chunk.targets}
        drawing = [(chunk, end - 1) for chunk, end in spans if chunk.draws]
        draws = self._draw(drawing, hidden) if drawing else lambda: ({}, {})
        return lambda: Outcome(*draws(), {slot: wait() for slot, wait in scores.items()})

    @torch.inference_mode()
    def read_blocks(self, blocks: list[BlockId]) -> Callable[[], memoryview]:
        indices, kv, shard = self._ops.upload(np.array(blocks)), self._forward.kv, self._decoder.shard
        own = torch.stack([each.transpose(0, 1).index_select(0, indices) for each in (kv.keys, kv.values)], dim=1)
        copies = max(shard.ranks // self._decoder.config.kv_heads, 1)  # of each head, where ranks outnumber them
        wait = self._ops.download(shard.join(own.contiguous(), dim=3)[:, :, :, ::copies].contiguous())
        return lambda: wait().view(torch.uint8).flatten().numpy().data

    @torch.inference_mode()
    def write_blocks(self, blocks: list[BlockId], contents: memoryview) -> None:
        indices, kv = self._ops.upload(np.array(blocks)), self._forward.kv
        heads = self._decoder.shard.part(self._decoder.config.kv_heads)
        octets = np.frombuffer(contents, np.uint8).reshape(len(blocks), *self._block_shape[:-1], -1)
        keys, values = self._ops.upload(octets[:, :, :, heads].copy()).view(self._ops.dtype).unbind(1)
        kv.keys.transpose(0, 1)[indices], kv.values.transpose(0, 1)[indices] = keys, values

    def _draw(
        self, drawing: list[tuple[Chunk, int]], hidden: Tensor
    ) -> Callable[[], tuple[dict[Slot, int], dict[Slot, TokenLogprobs]]]:
        """Draws a token for each chunk, from the row of `hidden` that is given with it."""
        chunks, slots = [chunk for chunk, _ in drawing], [chunk.slot for chunk, _ in drawing]
        last_rows, device_slots = self._ops.upload(np.array([[row for _, row in drawing], slots])).unbind()
        logits = self._decoder.logits(hidden[last_rows])
        requests = self._sampler.requests
        tops = {row: top for row, slot in enumerate(slots) if (top := requests[slot].logprobs) is not None}
        reported = self._ops.upload(np.array(list(tops))) if tops else slice(0)
        untouched = logits[reported]  # a copy, since the sampler overwrites the logits

        self._forward.latest_tokens[device_slots] = tokens = self._sampler(logits, chunks)
        logprobs = self._logprobs(untouched, tokens[reported], list(tops.values())) if tops else list
        drawn = self._ops.download(tokens)
        return lambda: (
            dict(zip(slots, drawn().tolist(), strict=True)),
            {slots[row]: each for row, each in zip(tops, logprobs(), strict=True)},
        )

    def _score(self, chunk: Chunk, hidden: Tensor) -> Callable[[], list[TokenLogprobs]]:
        """The logprobs of a chunk's targets. Its own rows are the last of `hidden`."""
        top = self._sampler.requests[chunk.slot].prompt_logprobs or 0
        targets = self._ops.upload(np.array(chunk.targets))
        rows = hidden[chunk.start - chunk.end :][: len(targets)]
        parts = [
            self._logprobs(self._decoder.logits(part), tokens, [top] * len(tokens))
            for part, tokens in zip(torch.split(rows, SCORED_ROWS), torch.split(targets, SCORED_ROWS), strict=True)
        ]
        return lambda: [each for wait in parts for each in wait()]

    def _logprobs(self, logits: Tensor, tokens: Tensor, tops: list[int]) -> Callable[[], list[TokenLogprobs]]:
        """For each row, the logprob of its token and of so many of the likeliest."""
        logprobs = logits.log_softmax(dim=1)
        # Always as many, or the order of tied tokens could depend on what the rest of the batch asks for.
        values, indices = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
        waits = [self._ops.download(each) for each in (logprobs.gather(1, tokens.long()[:, None]), indices, values)]
        return lambda: [
            TokenLogprobs(own, list(zip(likeliest[:top], theirs[:top], strict=True)))
            for top, [own], likeliest, theirs in zip(tops, *(wait().tolist() for wait in waits), strict=True)
        ]
