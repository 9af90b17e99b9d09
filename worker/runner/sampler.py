"""Turns logits into tokens, on the device. A row's token depends on its own request and logits, and nothing else."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...protocol.generation import Generate, Sampling
from ..engine.step import Chunk, NewRequestData
from ..kv_cache.manager import ReqIndex
from ..ops import Ops

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow
_LEAST_TEMPERATURE = 1e-30  # stands for 0
_BAN = -1e30  # finite, so that a grammar can end before `min_tokens` if it has to


def uniform(seed: int, choice: int, position: int) -> float:
    """The number in [0, 1) that picks a sampled token. It has 24 bits, so that float32 holds it exactly."""
    digest = hashlib.blake2b(b"%d,%d,%d" % (seed, choice, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


class SampleRow(NamedTuple):
    """One row of logits: the request and the position that a token is sampled for."""

    req_index: ReqIndex
    request: Generate
    position: int
    drafts: list[int]  # the draft tokens before this position, which the rows just before this one verify
    grammar_bitmask: bytes | None


class Sampler:
    """Applies biases, the bans of `min_tokens`, grammars and penalties, and samples. A row pays for what it uses."""

    def __init__(self, ops: Ops, max_requests: int, vocab_size: int) -> None:
        self._ops = ops
        self._vocab_size = vocab_size
        self.requests: dict[ReqIndex, Generate] = {}
        # For each request with penalties: how often it has generated each token, and whether its prompt has it.
        self._counts = torch.empty(max_requests, vocab_size, dtype=torch.int32, device=ops.device)
        self._prompted = torch.empty(max_requests, vocab_size, dtype=torch.bool, device=ops.device)

    def add_request(self, new: NewRequestData) -> None:
        self.requests[new.req_index] = request = new.request
        if _has_penalties(request.sampling):
            generated = self._ops.upload(np.array(request.generated, np.int64))
            prompt = self._ops.upload(np.array(request.prompt.tokens, np.int64))
            self._counts[new.req_index].zero_().index_add_(0, generated, torch.ones_like(generated, dtype=torch.int32))
            self._prompted[new.req_index].zero_().index_fill_(0, prompt, True)

    def sample_rows(self, chunk: Chunk) -> list[SampleRow]:
        request, tokens = self.requests[chunk.req_index], chunk.tokens or []
        position = chunk.end + 1 - chunk.num_samples - len(request.prompt.tokens)
        return [
            SampleRow(chunk.req_index, request, position + ahead, tokens[1 : 1 + ahead], chunk.grammar_bitmask)
            for ahead in range(chunk.num_samples)
        ]

    def __call__(self, logits: Tensor, samples: list[SampleRow]) -> tuple[Tensor, Tensor | None]:
        """Returns a token for each row, and the logits of the rows that ask for logprobs, if any do.

        `logits` has a row for each of the `samples`, and is overwritten.
        """
        settings = self._ops.upload(np.array(list(map(self._settings, samples)), np.float32))
        reporting = [row for row, sample in enumerate(samples) if sample.request.logprobs is not None]
        reported = logits[self._ops.upload(np.array(reporting))] if reporting else None
        self._bias(logits, samples)
        self._mask(logits, samples)
        penalised = {row: sample for row, sample in enumerate(samples) if _has_penalties(sample.request.sampling)}
        count_tokens = self._penalise(logits, penalised) if penalised else None
        for place, row in enumerate(reporting):
            if reported is not None and samples[row].request.after_sampling:
                reported[place] = processed_logits(logits[row], settings[row])

        tokens = self._ops.sample(logits, settings)
        if count_tokens:
            count_tokens(tokens)
        return tokens, reported

    def _settings(self, sample: SampleRow) -> tuple[float, ...]:
        """A row of the settings that `Ops.sample` takes."""
        sampling = sample.request.sampling
        if sampling.temperature < _GREEDY_BELOW:
            return 0, self._vocab_size, 1, 0, 0
        top_k = min(sampling.top_k or self._vocab_size, self._vocab_size)
        point = uniform(sampling.seed, sampling.choice, sample.position)
        return sampling.temperature, top_k, sampling.top_p, sampling.min_p, point

    def _bias(self, logits: Tensor, samples: list[SampleRow]) -> None:
        places: list[int] = []
        amounts: list[float] = []
        for row, (_, request, position, _, _) in enumerate(samples):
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

    def _mask(self, logits: Tensor, samples: list[SampleRow]) -> None:
        bitmasks = enumerate(sample.grammar_bitmask for sample in samples)
        if masks := {row: np.frombuffer(bitmask, np.uint8) for row, bitmask in bitmasks if bitmask}:
            rows, octets = self._ops.upload(np.array(list(masks))), self._ops.upload(np.stack(list(masks.values())))
            bits = octets[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
            logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : self._vocab_size] == 0, -torch.inf)

    def _penalise(self, logits: Tensor, samples: dict[int, SampleRow]) -> Callable[[Tensor], None]:
        """Penalises these rows. Returns a function that counts their samples, except any after a rejected draft."""
        upload, vocab_size = self._ops.upload, self._vocab_size
        rows, req_indices = upload(np.array([(row, each.req_index) for row, each in samples.items()]).T.copy()).unbind()
        counts = self._counts[req_indices]
        drafts = [
            (place, draft, verifying_row)
            for place, (row, sample) in enumerate(samples.items())
            for verifying_row, draft in enumerate(sample.drafts, row - len(sample.drafts))
        ]
        if drafts:
            places, drafted, verifying_rows = upload(np.array(drafts)).unbind(1)
            counts.view(-1).index_add_(0, places * vocab_size + drafted, torch.ones_like(drafted, dtype=counts.dtype))

        strengths = upload(np.array([_penalties(sample.request.sampling) for sample in samples.values()], np.float32))
        repetition, frequency, presence = strengths[:, None].unbind(2)
        own, generated = logits[rows], counts > 0
        dampened = torch.where(own > 0, own / repetition, own * repetition)
        own = torch.where(generated | self._prompted[req_indices], dampened, own)
        logits[rows] = own - frequency * counts - presence * generated

        def count(tokens: Tensor) -> None:
            accepted = torch.ones_like(rows, dtype=counts.dtype)
            if drafts:
                accepted.index_add_(0, places, (tokens[verifying_rows] != drafted).int(), alpha=-1).clamp_(min=0)
            self._counts.view(-1).index_add_(0, req_indices * vocab_size + tokens[rows], accepted)

        return count


def processed_logits(logits: Tensor, settings: Tensor) -> Tensor:
    """One row's logits after temperature, top-k, top-p and min-p. It sorts, so it is used only to report logprobs."""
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
