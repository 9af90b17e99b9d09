"""Turns logits into tokens, on the device. A row's token depends on its own request and logits, and nothing else."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...protocol.generation import Generate, Sampling
from ..engine.step import Chunk, NewRequestData, ReqIndex
from ..ops import Ops

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow
_LEAST_TEMPERATURE = 1e-30  # stands for 0
_BAN = -1e30  # finite, so that a grammar can end before `min_tokens` if it has to


def uniform(seed: int, choice: int, position: int) -> float:
    """The number in [0, 1) behind a draw. It has 24 bits, so that float32 holds it exactly."""
    digest = hashlib.blake2b(b"%d,%d,%d" % (seed, choice, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


class SampleRow(NamedTuple):
    """What one row of logits is for."""

    slot: ReqIndex
    request: Generate
    position: int
    guesses: list[int]  # those of its chunk that it follows; the rows just before it are the draws that test them
    allowed: bytes | None


class Sampler:
    """Applies biases, the bans of `min_tokens`, grammars and penalties, and draws. Only rows that ask pay for each."""

    def __init__(self, ops: Ops, slots: int, vocab_size: int) -> None:
        self._ops = ops
        self._vocab_size = vocab_size
        self.requests: dict[ReqIndex, Generate] = {}
        # A slot's rows are filled in only if its request has penalties.
        self._counts = torch.empty(slots, vocab_size, dtype=torch.int32, device=ops.device)  # of generated tokens
        self._prompted = torch.empty(slots, vocab_size, dtype=torch.bool, device=ops.device)

    def join(self, join: NewRequestData) -> None:
        self.requests[join.slot] = request = join.request
        if _has_penalties(request.sampling):
            generated, prompt = (
                self._ops.upload(np.array(x, np.int64)) for x in (request.generated, request.prompt.tokens)
            )
            self._counts[join.slot].zero_().index_add_(0, generated, torch.ones_like(generated, dtype=torch.int32))
            self._prompted[join.slot].zero_().index_fill_(0, prompt, True)

    def draws(self, chunk: Chunk) -> list[SampleRow]:
        request, tokens = self.requests[chunk.slot], chunk.tokens or []
        position = chunk.end + 1 - chunk.draws - len(request.prompt.tokens)
        return [
            SampleRow(chunk.slot, request, position + ahead, tokens[1 : 1 + ahead], chunk.allowed)
            for ahead in range(chunk.draws)
        ]

    def __call__(self, logits: Tensor, draws: list[SampleRow]) -> tuple[Tensor, Tensor | None]:
        """The token of each draw, and the logits to report for those that ask for logprobs, if any do.

        `logits` has a row for each draw, and is overwritten.
        """
        settings = self._ops.upload(np.array(list(map(self._settings, draws)), np.float32))
        reporting = [row for row, draw in enumerate(draws) if draw.request.logprobs is not None]
        reported = logits[self._ops.upload(np.array(reporting))] if reporting else None
        self._bias(logits, draws)
        self._mask(logits, draws)
        penalised = {row: draw for row, draw in enumerate(draws) if _has_penalties(draw.request.sampling)}
        count_tokens = self._penalise(logits, penalised) if penalised else None
        for place, row in enumerate(reporting):
            if reported is not None and draws[row].request.after_sampling:
                reported[place] = _after_cuts(logits[row], settings[row])

        tokens = self._ops.sample(logits, settings)
        if count_tokens:
            count_tokens(tokens)
        return tokens, reported

    def _settings(self, draw: SampleRow) -> tuple[float, ...]:
        """A row of the settings that `Ops.draw` takes."""
        sampling = draw.request.sampling
        if sampling.temperature < _GREEDY_BELOW:
            return 0, self._vocab_size, 1, 0, 0
        top_k = min(sampling.top_k or self._vocab_size, self._vocab_size)
        point = uniform(sampling.seed, sampling.choice, draw.position)
        return sampling.temperature, top_k, sampling.top_p, sampling.min_p, point

    def _bias(self, logits: Tensor, draws: list[SampleRow]) -> None:
        places: list[int] = []
        amounts: list[float] = []
        for row, (_, request, position, _, _) in enumerate(draws):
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

    def _mask(self, logits: Tensor, draws: list[SampleRow]) -> None:
        if masks := {row: np.frombuffer(draw.allowed, np.uint8) for row, draw in enumerate(draws) if draw.allowed}:
            rows, octets = self._ops.upload(np.array(list(masks))), self._ops.upload(np.stack(list(masks.values())))
            bits = octets[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
            logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : self._vocab_size] == 0, -torch.inf)

    def _penalise(self, logits: Tensor, draws: dict[int, SampleRow]) -> Callable[[Tensor], None]:
        """Penalises these rows. The result counts their tokens, but for any that followed a wrong guess."""
        upload, vocab_size = self._ops.upload, self._vocab_size
        rows, slots = upload(np.array([list(draws), [draw.slot for draw in draws.values()]])).unbind()
        counts = self._counts[slots]
        guesses = [
            (place, guess, testing_row)
            for place, (row, draw) in enumerate(draws.items())
            for testing_row, guess in enumerate(draw.guesses, row - len(draw.guesses))
        ]
        if guesses:
            places, guessed, testing_rows = upload(np.array(guesses)).unbind(1)
            counts.view(-1).index_add_(0, places * vocab_size + guessed, torch.ones_like(guessed, dtype=counts.dtype))

        strengths = upload(np.array([_penalties(draw.request.sampling) for draw in draws.values()], np.float32))
        repetition, frequency, presence = strengths[:, None].unbind(2)
        own, generated = logits[rows], counts > 0
        dampened = torch.where(own > 0, own / repetition, own * repetition)
        own = torch.where(generated | self._prompted[slots], dampened, own)
        logits[rows] = own - frequency * counts - presence * generated

        def count(tokens: Tensor) -> None:
            stands = torch.ones_like(rows, dtype=counts.dtype)
            if guesses:
                stands.index_add_(0, places, (tokens[testing_rows] != guessed).int(), alpha=-1).clamp_(min=0)
            self._counts.view(-1).index_add_(0, slots * vocab_size + tokens[rows], stands)

        return count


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
