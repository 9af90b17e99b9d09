"""Sampling in plain torch, as `Ops.sample` describes it. It sorts each row to find the cut-offs."""

import torch
from torch import Tensor

from ....protocol.generation import NO_TOKEN
from ..noise import GUMBEL_MULTIPLIERS
from .pointwise import widened

_LEAST_TEMPERATURE = 1e-30  # stands for 0
_WORD = 0xFFFFFFFF


def processed_logits(logits: Tensor, settings: Tensor) -> Tensor:
    """Logits after temperature, top-k, top-p and min-p, with the highest at 0. They may be one row, or many."""
    temperature, top_k, top_p, min_p = settings[..., :4, None].unbind(-2)
    logits = widened(logits)
    scaled = (logits - logits.amax(-1, keepdim=True)) / temperature.clamp(min=_LEAST_TEMPERATURE)
    weights, places = scaled.exp(), torch.arange(logits.shape[-1], device=logits.device)
    ranked = weights.sort(descending=True).values * (places < top_k)
    through = ranked.cumsum(-1, dtype=torch.float64)  # in which a GPU's changing order of additions moves no cut-off
    kept = (ranked > 0) & (through - ranked < top_p * through[..., -1:])
    least = torch.maximum(torch.where(kept, ranked, 1).amin(-1, keepdim=True), min_p)
    return scaled.masked_fill(weights < least, -torch.inf)


def sample_by_inverse_cdf(logits: Tensor, settings: Tensor) -> Tensor:
    """Samples with `UniformNoise`."""
    through = processed_logits(logits, settings).exp().cumsum(1, dtype=torch.float64)
    sampled = (through <= settings[:, 4:] * through[:, -1:]).sum(1)
    return _final_tokens(sampled, logits, settings)


def sample_by_gumbel_max(logits: Tensor, settings: Tensor) -> Tensor:
    """Samples with `GumbelNoise`."""
    return _final_tokens(perturbed_logits(logits, settings).argmax(1), logits, settings)


def perturbed_logits(logits: Tensor, settings: Tensor) -> Tensor:
    """The processed logits plus each token's Gumbel noise."""
    first, second = settings[:, 4:, None].long().unbind(1)
    hashes = _mix(_mix(torch.arange(logits.shape[1], device=logits.device) ^ first) ^ second)
    uniform = ((hashes + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return processed_logits(logits, settings) - (-torch.log1p(-uniform)).log()


def _mix(words: Tensor) -> Tensor:
    """A hash of 32-bit words, which are held in int64."""
    words = (words ^ words >> 16) * GUMBEL_MULTIPLIERS[0] & _WORD
    words = (words ^ words >> 15) * GUMBEL_MULTIPLIERS[1] & _WORD
    return words ^ words >> 15


def _final_tokens(sampled: Tensor, logits: Tensor, settings: Tensor) -> Tensor:
    """The `sampled` tokens, except in the rows that are greedy and those that hold NaN or +inf."""
    peaks, likeliest = logits.max(1)  # the peak is NaN if any logit is
    return torch.where(peaks < torch.inf, torch.where(settings[:, 0] == 0, likeliest, sampled), NO_TOKEN).int()
