"""Runs steps on a torch model. Nothing here waits for the device, except the functions that it returns."""

from collections.abc import Callable
from itertools import accumulate
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...protocol.generation import MAX_TOP_LOGPROBS, TokenLogprobs
from ..engine.step import Chunk, Limits, ModelRunnerOutput, ReqIndex, SchedulerOutput
from ..kv_cache.block_pool import BlockId
from ..ops import Ops
from .sampler import Sampler, SampleRow

Item = TypeVar("Item")

SCORED_ROWS = 128
"""A prompt's logprobs are computed this many positions at a time, since each takes a row of logits."""


class ModelBackend(Protocol):
    """A model with the KV of its sequences: `Forward` or `StockForward`."""

    ops: Ops
    vocab_size: int
    lookahead: int  # see `Runner`
    block_bytes: int
    latest_tokens: Tensor
    """What each slot drew last, given a `lookahead`. So a step can start before the host has seen the token."""

    def seat(self, step: SchedulerOutput) -> None:
        """Takes note of the sequences that have come and gone."""

    def rows(self, chunk: Chunk) -> int:
        """How many of its last tokens get a row: all of them if it has targets, and at least one."""

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """The chunks' rows, perhaps followed by padding. Chunks of one token come first."""

    def logits(self, rows: Tensor) -> Tensor:
        """[rows, vocab_size], in float32"""

    def read_blocks(self, blocks: list[BlockId]) -> Callable[[], memoryview]: ...

    def write_blocks(self, blocks: list[BlockId], contents: memoryview) -> None: ...


class ModelRunner:
    def __init__(self, network: ModelBackend, limits: Limits) -> None:
        self._network = network
        self._ops = network.ops
        self._sampler = Sampler(self._ops, limits.sequences, network.vocab_size)
        self.lookahead = network.lookahead
        self.block_bytes = network.block_bytes

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput) -> Callable[[], ModelRunnerOutput]:
        self._network.seat(step)
        for join in step.joins:
            self._sampler.join(join)
        chunks = sorted(step.chunks, key=lambda chunk: chunk.end - chunk.start)
        hidden = self._network(chunks)
        spans = list(zip(chunks, accumulate(map(self._network.rows, chunks)), strict=True))  # where each one's rows end
        scores = {chunk.slot: self._score(chunk, hidden[:end]) for chunk, end in spans if chunk.targets}
        draws = [draw for chunk in chunks for draw in self._sampler.draws(chunk)]
        rows = [row for chunk, end in spans for row in range(end - chunk.draws, end)]
        drawn = self._draw(draws, rows, hidden) if draws else lambda: ({}, {})
        return lambda: ModelRunnerOutput(*drawn(), {slot: wait() for slot, wait in scores.items()})

    @torch.inference_mode()
    def read_blocks(self, blocks: list[BlockId]) -> Callable[[], memoryview]:
        return self._network.read_blocks(blocks)

    @torch.inference_mode()
    def write_blocks(self, blocks: list[BlockId], contents: memoryview) -> None:
        self._network.write_blocks(blocks, contents)

    def _draw(
        self, draws: list[SampleRow], rows: list[int], hidden: Tensor
    ) -> Callable[[], tuple[dict[ReqIndex, list[int]], dict[ReqIndex, list[TokenLogprobs]]]]:
        """Makes each draw from its row of `hidden`."""
        upload, slots = self._ops.upload, [draw.slot for draw in draws]
        if len(rows) < hidden.shape[0]:
            hidden = hidden[upload(np.array(rows))]
        tokens, reported = self._sampler(self._network.logits(hidden), draws)
        if self.lookahead:  # of a slot's several draws any may land here, since the next step waits to see them all
            self._network.latest_tokens[upload(np.array(slots))] = tokens
        tops = {row: top for row, draw in enumerate(draws) if (top := draw.request.logprobs) is not None}
        logprobs: Callable[[], list[TokenLogprobs]] = list
        if reported is not None:
            logprobs = self._logprobs(reported, tokens[upload(np.array(list(tops)))], list(tops.values()))
        drawn = self._ops.download(tokens)
        return lambda: (_by_slot(slots, drawn().tolist()), _by_slot([slots[row] for row in tops], logprobs()))

    def _score(self, chunk: Chunk, hidden: Tensor) -> Callable[[], list[TokenLogprobs]]:
        """The logprobs of a chunk's targets. Its own rows are the last of `hidden`."""
        top = self._sampler.requests[chunk.slot].prompt_logprobs or 0
        targets = self._ops.upload(np.array(chunk.targets))
        rows = hidden[chunk.start - chunk.end :][: len(targets)]
        parts = [
            self._logprobs(self._network.logits(part), tokens, [top] * len(tokens))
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


def _by_slot(slots: list[ReqIndex], items: list[Item]) -> dict[ReqIndex, list[Item]]:
    groups: dict[ReqIndex, list[Item]] = {}
    for slot, item in zip(slots, items, strict=True):
        groups.setdefault(slot, []).append(item)
    return groups
