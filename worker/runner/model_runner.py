"""Runs steps on a torch model. Nothing here waits for the device, except copies and the functions that it returns."""

import time
from collections.abc import Callable

import numpy as np
import torch

from ...protocol.generation import TokenLogprobs
from ..engine.step import Bitmasks, Chunk, Limits, ModelRunnerOutput, SchedulerOutput
from ..kv_cache.allocation import BlockIds
from .backend import ModelBackend
from .input_batch import ChunkArrays
from .logprobs import prompt_logprobs
from .ngram import NgramProposer
from .proposer import Launch, Proposer
from .sampler import Sampler

PROMPT_LOGPROB_ROWS = 128
"""A prompt's logprobs are computed this many positions at a time, since each takes a row of logits."""


class ModelRunner:
    """A `Runner` for a real model: the backend's forward pass, then sampling, logprobs and draft tokens."""

    def __init__(self, backend: ModelBackend, limits: Limits, proposer: Proposer | None = None) -> None:
        """Without a `proposer`, drafts come from n-grams."""
        self.backend = backend
        self._ops = backend.ops
        self._sampler = Sampler(backend, limits)
        self._proposer: Proposer = proposer or NgramProposer(limits.drafts)
        self.vocab_size = backend.vocab_size
        self.lookahead = backend.lookahead
        self.block_bytes = backend.block_bytes

    @torch.inference_mode()
    def forward(self, step: SchedulerOutput) -> None:
        started_s, batch = time.perf_counter(), ChunkArrays.of(step.chunks)
        row_ends = self.backend.forward(step, batch)
        self._launched = step, batch, row_ends
        self._proposer.on_launch(Launch(step, self.backend.hidden, row_ends, started_s))

    @torch.inference_mode()
    def sample(self, bitmasks: Bitmasks) -> Callable[[], ModelRunnerOutput]:
        step, batch, row_ends = self._launched
        self._sampler.update_states(step)
        scoring = {
            chunk.req_index: self._prompt_logprobs(chunk, row_ends[place])
            for place, chunk in enumerate(step.chunks)
            if chunk.prompt_logprob_ids
        }
        sampled = self._sampler(batch, row_ends, bitmasks)

        def output() -> ModelRunnerOutput:
            tokens, logprobs = sampled()
            of_prompts = {req_index: wait() for req_index, wait in scoring.items()}
            drafts = self._proposer.propose(step, tokens)
            costs = self._proposer.fixed_rows, self._proposer.runs_drafter_next
            return ModelRunnerOutput(tokens, logprobs, of_prompts, drafts, *costs)

        return output

    @torch.inference_mode()
    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        self.backend.read_blocks(block_ids, out)

    @torch.inference_mode()
    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        self.backend.write_blocks(block_ids, contents)

    def _prompt_logprobs(self, chunk: Chunk, row_end: int) -> Callable[[], list[TokenLogprobs]]:
        """The logprobs of a chunk's `prompt_logprob_ids`. Its hidden states end before the row `row_end`."""
        request = self._sampler.requests[chunk.req_index]
        prompt_logprob_ids = self._ops.upload(np.array(chunk.prompt_logprob_ids))
        rows = self.backend.hidden[row_end - (chunk.end - chunk.start) :][: len(prompt_logprob_ids)]
        parts = []
        for part, tokens in zip(
            *(torch.split(each, PROMPT_LOGPROB_ROWS) for each in (rows, prompt_logprob_ids)), strict=True
        ):
            self.backend.plan_logits(np.full(len(part), chunk.req_index, np.int32), len(part))
            parts.append(prompt_logprobs(self._ops, self.backend.logits(part).float(), tokens, request))
        return lambda: [each for wait in parts for each in wait()]
