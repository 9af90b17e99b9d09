"""Changes logits before they are sampled from: biases, the bans of `min_tokens`, grammars and penalties."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...protocol.generation import Generate, Sampling
from ..engine.step import NewRequestData
from ..kv_cache.allocation import ReqIndex
from ..ops import Ops

_BAN = -1e30  # finite, so that a grammar can end before `min_tokens` if it has to


class SampleRow(NamedTuple):
    """One row of logits: the request and the position that a token is sampled for."""

    req_index: ReqIndex
    request: Generate
    position: int
    drafts: list[int]  # the draft tokens before this position, which the rows just before this one verify
    grammar_bitmask: bytes | None


SampleRows: TypeAlias = dict[int, SampleRow]
"""Some of a step's rows of logits, by their numbers."""


def changes_logits(request: Generate) -> bool:
    """Whether a request needs `LogitsProcessors` even with no grammar."""
    return bool(request.sampling.logit_bias or request.stopping.min_tokens or _has_penalties(request.sampling))


class LogitsProcessors:
    """Applies each of the changes to the rows that ask for it, on the device. A row pays for what it uses."""

    def __init__(self, ops: Ops, max_requests: int, vocab_size: int) -> None:
        self._ops = ops
        self._vocab_size = vocab_size
        # For each request with penalties: how often it has generated each token, and whether its prompt has it.
        self._counts = torch.empty(max_requests, vocab_size, dtype=torch.int32, device=ops.device)
        self._prompted = torch.empty(max_requests, vocab_size, dtype=torch.bool, device=ops.device)

    def add_request(self, new: NewRequestData) -> None:
        if _has_penalties(new.request.sampling):
            generated = self._ops.upload(np.array(new.request.generated, np.int64))
            prompt = self._ops.upload(np.array(new.request.prompt.tokens, np.int64))
            self._counts[new.req_index].zero_().index_add_(0, generated, torch.ones_like(generated, dtype=torch.int32))
            self._prompted[new.req_index].zero_().index_fill_(0, prompt, True)

    def __call__(self, logits: Tensor, samples: SampleRows) -> Callable[[Tensor], None]:
        """Changes these rows in place. Returns a function that must be given the tokens sampled from all rows."""
        self._bias(logits, samples)
        self._mask(logits, samples)
        penalised = {row: sample for row, sample in samples.items() if _has_penalties(sample.request.sampling)}
        return self._penalise(logits, penalised) if penalised else lambda tokens: None

    def _bias(self, logits: Tensor, samples: SampleRows) -> None:
        places: list[int] = []
        amounts: list[float] = []
        for row, (_, request, position, _, _) in samples.items():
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

    def _mask(self, logits: Tensor, samples: SampleRows) -> None:
        bitmasks = ((row, sample.grammar_bitmask) for row, sample in samples.items())
        if masks := {row: np.frombuffer(bitmask, np.uint8) for row, bitmask in bitmasks if bitmask}:
            rows, octets = self._ops.upload(np.array(list(masks))), self._ops.upload(np.stack(list(masks.values())))
            bits = octets[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
            logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : self._vocab_size] == 0, -torch.inf)

    def _penalise(self, logits: Tensor, samples: SampleRows) -> Callable[[Tensor], None]:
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


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty


def _has_penalties(sampling: Sampling) -> bool:
    return _penalties(sampling) != (1, 0, 0)
