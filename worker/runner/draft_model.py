"""Runs a draft model: reads a sequence's tokens into its KV cache, and samples guesses at the next ones."""

import math

import torch
from msgspec import structs
from torch import Tensor

from ...protocol.generation import NO_TOKEN
from ..engine.step import Chunk, Limits, NewRequestData, SchedulerOutput
from ..models.decoder import Decoder
from .draft_cache import DraftCache, DraftSequence, Guess, Outcome
from .input_batch import ChunkArrays
from .native_backend import NativeBackend
from .sampler import Sampler

SCORED_TOKENS = 12
"""When the draft model catches up with a sequence, it is scored on this many of the last tokens."""


class _DraftBackend(NativeBackend):
    """Gives logits over the served model's vocabulary. Models that share a tokenizer may pad theirs differently."""

    def __init__(self, model: Decoder, limits: Limits, vocab_size: int) -> None:
        super().__init__(model, limits)
        self._padding, self.vocab_size = vocab_size - self.vocab_size, vocab_size
        self.sampling_graph_sizes = ()  # every sample's logprob is read, which no graph does

    def logits(self, rows: Tensor) -> Tensor:
        logits = super().logits(rows)
        return torch.nn.functional.pad(logits, (0, self._padding), value=-math.inf) if self._padding else logits


class DraftModel:
    """A small model with its own KV cache. Each call waits for the device.

    It samples with each request's own settings and random numbers, so it agrees with the served model most often.
    The sequences that it is given must be held by `cache`, with room reserved.
    """

    def __init__(self, model: Decoder, limits: Limits, vocab_size: int, enable_caching: bool) -> None:
        """`limits` are its own, and `vocab_size` is the served model's."""
        self.limits = limits
        self.cache = DraftCache(limits, enable_caching)
        self._backend = _DraftBackend(model, limits, vocab_size)
        self._sampler = Sampler(self._backend, structs.replace(limits, drafts=SCORED_TOKENS))

    def catch_up(self, sequence: DraftSequence) -> list[Outcome]:
        """Reads up to one step's worth of a sequence's unread tokens, but never the last.

        Returns how its guesses at the last generated tokens would have fared. That costs the served model nothing.
        """
        tokens, start = sequence.tokens, sequence.num_computed_tokens
        last = len(tokens) - 1
        first_scored = max(start, last - min(SCORED_TOKENS, sequence.num_output_tokens))
        end = min(first_scored, start + self.limits.step_tokens)
        if start < end:
            self._run({sequence: self._chunk(sequence, tokens[start:end], num_samples=0)})
        if end < first_scored or end == last:
            return []
        [guesses] = self._run({sequence: self._chunk(sequence, tokens[end:last], num_samples=last - end)})
        real = tokens[end + 1 :]
        return [Outcome(guess.confidence, guess.token == token) for guess, token in zip(guesses, real, strict=True)]

    def guess(self, sequences: list[DraftSequence]) -> None:
        """Adds one more to the `guesses` of each sequence, in one pass."""
        chunks = {}
        for each in sequences:
            unread = [each.guesses[-1].token] if each.guesses else each.tokens[each.num_computed_tokens :]
            chunks[each] = self._chunk(each, unread, num_samples=1)
        for sequence, guesses in zip(sequences, self._run(chunks), strict=True):
            sequence.guessed_from = len(sequence.tokens)
            sequence.guesses += guesses

    def _chunk(self, sequence: DraftSequence, tokens: list[int], num_samples: int) -> Chunk:
        start = sequence.num_computed_tokens
        return Chunk(self.cache.req_indices[sequence], start, start + len(tokens), tokens, num_samples)

    @torch.inference_mode()
    def _run(self, chunks: dict[DraftSequence, Chunk]) -> list[list[Guess]]:
        """Computes the chunks, and returns the samples of each that has any."""
        # A request is given anew at each first guess, so that its penalties forget the guesses that were wrong.
        new_requests = [_as_of(each, chunk) for each, chunk in chunks.items() if chunk.num_samples and not each.guesses]
        new_blocks, states = self.cache.begin_step(chunks)
        step = SchedulerOutput(new_requests, list(chunks.values()), new_blocks, states=states)
        batch = ChunkArrays.of(step.chunks)
        row_ends = self._backend.forward(step, batch)
        self._sampler.update_states(step)
        tokens, logprobs = self._sampler(batch, row_ends, {})()
        return [
            [_guess(token, each.logprob) for token, each in zip(sampled, logprobs[req_index], strict=True)]
            for req_index, sampled in tokens.items()
        ]


def _guess(token: int, logprob: float) -> Guess:
    """Where the draft model's logits are NaN, it guesses blindly. That costs time, and fails no request."""
    return Guess(0, 0.0) if token == NO_TOKEN else Guess(token, math.exp(logprob))


def _as_of(sequence: DraftSequence, chunk: Chunk) -> NewRequestData:
    """The request as it stands at the chunk's first sample. It asks for the logprob of each sample, and no other."""
    request = sequence.request
    generated = sequence.tokens[len(request.prompt.tokens) : chunk.end + 1 - chunk.num_samples]
    asking = structs.replace(request, generated=generated, logprobs=0, logprob_tokens=[], after_sampling=False)
    return NewRequestData(chunk.req_index, asking)
