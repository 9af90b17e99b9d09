"""Runs steps on a torch model. Nothing here waits for the device, except the functions that it returns."""

from collections.abc import Callable
from itertools import accumulate
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...protocol.generation import TokenLogprobs
from ..engine.step import Chunk, Limits, ModelRunnerOutput, SchedulerOutput
from ..kv_cache.manager import BlockIds, ReqIndex
from ..ops import Ops
from .logprobs import prompt_logprobs, sample_logprobs
from .ngram import NgramProposer
from .sampler import Sampler, SampleRow

Item = TypeVar("Item")

PROMPT_LOGPROB_ROWS = 128
"""A prompt's logprobs are computed this many positions at a time, since each takes a row of logits."""


class ModelBackend(Protocol):
    """A model with the KV of its sequences: `NativeBackend` or `TransformersBackend`."""

    ops: Ops
    vocab_size: int
    lookahead: int  # see `Runner`
    block_bytes: int
    latest_tokens: Tensor
    """Each request's last sampled token, on the device. With a `lookahead`, a step reads it before the host has."""

    def update_states(self, step: SchedulerOutput) -> None:
        """Sets up the requests that join the batch in this step, and forgets those that have left."""

    def rows(self, chunk: Chunk) -> int:
        """How many of a chunk's last tokens get an output row: at least one, and all if prompt logprobs are wanted."""

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """Runs the model, and returns the chunks' rows, perhaps followed by padding. Chunks of one token come first."""

    def logits(self, rows: Tensor) -> Tensor:
        """[rows, vocab_size], in float32"""

    def read_blocks(self, block_ids: BlockIds) -> Callable[[], memoryview]: ...

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None: ...


class ModelRunner:
    """A `Runner` for a real model: the backend's forward pass, then sampling, logprobs and draft tokens."""

    def __init__(self, backend: ModelBackend, limits: Limits) -> None:
        self._backend = backend
        self._ops = backend.ops
        self._sampler = Sampler(self._ops, limits.sequences, backend.vocab_size)
        self._proposer = NgramProposer(limits.drafts)
        self.lookahead = backend.lookahead
        self.block_bytes = backend.block_bytes

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput) -> Callable[[], ModelRunnerOutput]:
        self._backend.update_states(step)
        for new in step.new_requests:
            self._sampler.add_request(new)
        chunks = sorted(step.chunks, key=lambda chunk: chunk.end - chunk.start)
        hidden = self._backend(chunks)
        spans = list(zip(chunks, accumulate(map(self._backend.rows, chunks)), strict=True))  # where each one's rows end
        scoring = {
            chunk.req_index: self._prompt_logprobs(chunk, hidden[:end])
            for chunk, end in spans
            if chunk.prompt_logprob_ids
        }
        samples = [sample for chunk in chunks for sample in self._sampler.sample_rows(chunk)]
        rows = [row for chunk, end in spans for row in range(end - chunk.num_samples, end)]
        sampled = self._sample(samples, rows, hidden) if samples else lambda: ({}, {})

        def output() -> ModelRunnerOutput:
            tokens, logprobs = sampled()
            of_prompts = {req_index: wait() for req_index, wait in scoring.items()}
            return ModelRunnerOutput(tokens, logprobs, of_prompts, self._proposer.propose(step, tokens))

        return output

    @torch.inference_mode()
    def read_blocks(self, block_ids: BlockIds) -> Callable[[], memoryview]:
        return self._backend.read_blocks(block_ids)

    @torch.inference_mode()
    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        self._backend.write_blocks(block_ids, contents)

    def _sample(
        self, samples: list[SampleRow], rows: list[int], hidden: Tensor
    ) -> Callable[[], tuple[dict[ReqIndex, list[int]], dict[ReqIndex, list[TokenLogprobs]]]]:
        """Samples a token from each of these `rows` of `hidden`. Returns a function that waits for the results."""
        upload, req_indices = self._ops.upload, [sample.req_index for sample in samples]
        if len(rows) < hidden.shape[0]:
            hidden = hidden[upload(np.array(rows))]
        tokens, reported = self._sampler(self._backend.logits(hidden), samples)
        if self.lookahead:  # with drafts any of a request's samples may land here, but the next step then waits
            self._backend.latest_tokens[upload(np.array(req_indices))] = tokens
        asking = {row: sample.request for row, sample in enumerate(samples) if sample.request.logprobs is not None}
        logprobs: Callable[[], list[TokenLogprobs]] = list
        if reported is not None:
            their_tokens = tokens[upload(np.array(list(asking)))]
            logprobs = sample_logprobs(self._ops, reported, their_tokens, list(asking.values()))
        sampled = self._ops.download(tokens)
        return lambda: (
            _by_request(req_indices, sampled().tolist()),
            _by_request([req_indices[row] for row in asking], logprobs()),
        )

    def _prompt_logprobs(self, chunk: Chunk, hidden: Tensor) -> Callable[[], list[TokenLogprobs]]:
        """The logprobs of a chunk's `prompt_logprob_ids`. The chunk's rows are the last of `hidden`."""
        request = self._sampler.requests[chunk.req_index]
        prompt_logprob_ids = self._ops.upload(np.array(chunk.prompt_logprob_ids))
        rows = hidden[chunk.start - chunk.end :][: len(prompt_logprob_ids)]
        parts = [
            prompt_logprobs(self._ops, self._backend.logits(part), tokens, request)
            for part, tokens in zip(
                torch.split(rows, PROMPT_LOGPROB_ROWS),
                torch.split(prompt_logprob_ids, PROMPT_LOGPROB_ROWS),
                strict=True,
            )
        ]
        return lambda: [each for wait in parts for each in wait()]


def _by_request(req_indices: list[ReqIndex], items: list[Item]) -> dict[ReqIndex, list[Item]]:
    groups: dict[ReqIndex, list[Item]] = {}
    for req_index, item in zip(req_indices, items, strict=True):
        groups.setdefault(req_index, []).append(item)
    return groups
