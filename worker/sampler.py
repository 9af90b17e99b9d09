"""Turns logits into tokens, on the device. A row's token depends on its own request and logits, and nothing else."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from ..protocol.generation import Generate, Sampling
from .ops import Ops
from .step import Chunk, Join, Slot

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow
_LEAST_TEMPERATURE = 1e-30  # stands for 0
_BAN = -1e30  # finite, so that a grammar can end before `min_tokens` if it has to


def uniform(seed: int, choice: int, position: int) -> float:
    """The number in [0, 1) behind a draw. It has 24 bits, so that float32 holds it exactly."""
    digest = hashlib.blake2b(b"%d,%d,%d" % (seed, choice, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


class Sampler:
    """Applies biases, the bans of `min_tokens`, grammars and penalties, and draws. Only rows that ask pay for each."""

    def __init__(self, ops: Ops, slots: int, vocab_size: int) -> None:
        self._ops = ops
        self._vocab_size = vocab_size
        self.requests: dict[Slot, Generate] = {}
        # These hold only for slots with penalties.
        self._counts = torch.empty(slots, vocab_size, dtype=torch.int32, device=ops.device)  # of generated tokens
        self._prompted = torch.empty(slots, vocab_size, dtype=torch.bool, device=ops.device)

    def join(self, join: Join) -> None:
        self.requests[join.slot] = request = join.request
        if _has_penalties(request.sampling):
            generated, prompt = (self._ops.upload(np.array(x, np.int64)) for x in (request.generated, request.prompt))
            self._counts[join.slot].zero_().index_add_(0, generated, torch.ones_like(generated, dtype=torch.int32))
            self._prompted[join.slot].zero_().index_fill_(0, prompt, True)

    def __call__(self, logits: Tensor, chunks: list[Chunk]) -> tuple[Tensor, Tensor | None]:
        """The token that follows each chunk, and the logits to report for those that ask for logprobs, if any do.

        `logits` has a row for each chunk, and is overwritten.
        """
        requests = [self.requests[chunk.slot] for chunk in chunks]
        positions = [chunk.end - len(request.prompt) for chunk, request in zip(chunks, requests, strict=True)]
        settings = self._ops.upload(np.array(list(map(self._settings, requests, positions)), np.float32))
        reporting = [row for row, request in enumerate(requests) if request.logprobs is not None]
        reported = logits[self._ops.upload(np.array(reporting))] if reporting else None
        self._bias(logits, requests, positions)
        self._mask(logits, chunks)
        if penalised := [row for row, request in enumerate(requests) if _has_penalties(request.sampling)]:
            rows, slots = self._ops.upload(np.array([penalised, [chunks[row].slot for row in penalised]])).unbind()
            logits[rows] = self._penalise(logits[rows], slots, [requests[row].sampling for row in penalised])
        for place, row in enumerate(reporting):
            if reported is not None and requests[row].after_sampling:
                reported[place] = _after_cuts(logits[row], settings[row])

        tokens = self._ops.draw(logits, settings)
        if penalised:
            self._counts[slots, tokens[rows]] += 1
        return tokens, reported

    def _settings(self, request: Generate, position: int) -> tuple[float, ...]:
        sampling = request.sampling
        if sampling.temperature < _GREEDY_BELOW:
            return 0, self._vocab_size, 1, 0, 0
        top_k = min(sampling.top_k or self._vocab_size, self._vocab_size)
        draw = uniform(sampling.seed, sampling.choice, position)
        return sampling.temperature, top_k, sampling.top_p, sampling.min_p, draw

    def _bias(self, logits: Tensor, requests: list[Generate], positions: list[int]) -> None:
        places: list[int] = []
        amounts: list[float] = []
        for row, (request, position) in enumerate(zip(requests, positions, strict=True)):
            biases, stopping = request.sampling.logit_bias, request.stopping
            if position < stopping.min_tokens:
                endings = (token for token in stopping.eos_tokens | stopping.stop_tokens if token < self._vocab_size)
                biases = biases | dict.fromkeys(endings, _BAN)
            if biases:
                places += (row * self._vocab_size + token for token in biases)
                amounts += biases.values()
        if places:
            upload = self._ops.upload
            logits.view(-1).index_add_(0, upload(np.array(places)), upload(np.array(amounts, np.float32)))

    def _mask(self, logits: Tensor, chunks: list[Chunk]) -> None:
        if masks := {row: np.frombuffer(chunk.allowed, np.uint8) for row, chunk in enumerate(chunks) if chunk.allowed}:
            rows, octets = self._ops.upload(np.array(list(masks))), self._ops.upload(np.stack(list(masks.values())))
            bits = octets[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
            logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : self._vocab_size] == 0, -torch.inf)

    def _penalise(self, logits: Tensor, slots: Tensor, samplings: list[Sampling]) -> Tensor:
        strengths = self._ops.upload(np.array([_penalties(sampling) for sampling in samplings], np.float32))
        repetition, frequency, presence = strengths[:, None].unbind(2)
        counts = self._counts[slots]
        generated = counts > 0
        dampened = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(generated | self._prompted[slots], dampened, logits)
        return logits - frequency * counts - presence * generated


def _after_cuts(logits: Tensor, settings: Tensor) -> Tensor:
    """One row's logits as `Ops.draw` weighs them. It sorts, which a draw never does, so only a report pays for it."""
    temperature, top_k, top_p, min_p, _ = settings.unbind()
    scaled = (logits - logits.max()) / temperature.clamp(min=_LEAST_TEMPERATURE)
    weights = scaled.exp()
    ranked = weights.sort(descending=True).values * (torch.arange(len(logits), device=logits.device) < top_k)
    kept = (ranked > 0) & (ranked.cumsum(0) - ranked < top_p * ranked.sum())
    least = torch.maximum(torch.where(kept, ranked, 1).min(), min_p)
    return scaled.masked_fill(weights < least, -torch.inf)


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty


def _has_penalties(sampling: Sampling) -> bool:
    return _penalties(sampling) != (1, 0, 0)
