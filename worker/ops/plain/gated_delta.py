"""The gated delta rule in plain torch. It takes up to 64 tokens at a time, as a few matrix products."""

from collections.abc import Iterator
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gated_delta import L2_EPS, DeltaShape, DeltaState, DeltaWeights, UnplannedDelta
from ..state import NO_SLOT, StateMetadata
from .pointwise import rms_norm, widened

# These bound the memory that a step takes.
_MAX_SEQUENCES, _MAX_TOKENS = 16, 64


class PlainGatedDelta(UnplannedDelta):
    """`GatedDelta` on any device. It waits for the device in every layer, to see the metadata."""

    def __init__(self, shape: DeltaShape, weights: DeltaWeights, device: torch.device) -> None:
        self._shape, self._weights = shape, weights.on(device)

    def __call__(self, qkvz: Tensor, ba: Tensor, state: DeltaState, metadata: StateMetadata, plan: Tensor) -> Tensor:
        shape, targets = self._shape, metadata.targets.tolist()
        out = qkvz.new_zeros(len(qkvz), shape.value_heads, shape.value_size)
        for chunks, rows in _batches(metadata.starts.tolist()):
            sources = metadata.sources[chunks]
            recurrent, window = (_read(each, sources) for each in state)
            x, gates, results, slots = (
                torch.unflatten(each[rows], 0, (len(sources), -1))
                for each in (qkvz[:, : shape.channels], ba, out, metadata.targets)
            )
            own_targets = targets[rows][: x.shape[1]]  # chunks come together only if they have one row each
            for tokens in _pieces(own_targets):
                mixed, window = self._convolve(x[:, tokens], window)
                results[:, tokens], recurrent = self._recur(mixed, gates[:, tokens], recurrent)
                if own_targets[tokens.stop - 1] != NO_SLOT:
                    written = slots[:, tokens.stop - 1]
                    state.recurrent[written], state.window[written] = recurrent, window
        normed = rms_norm(widened(out), self._weights.norm, self._weights.eps).flatten(1)
        return (normed * F.silu(widened(qkvz[:, shape.channels :]))).to(qkvz.dtype)

    def _convolve(self, x: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:
        """x: [sequences, tokens, channels]. Returns the results in that shape, and the window after them."""
        inputs, tokens = torch.cat([window, x], dim=1), x.shape[1]
        terms = [inputs[:, tap : tap + tokens] * weights for tap, weights in enumerate(self._weights.conv)]
        return F.silu(sum(terms[1:], start=terms[0])), inputs[:, tokens:]

    def _recur(self, mixed: Tensor, ba: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's S @ q, [sequences, tokens, value_heads, value_size], and the last S.

        Each token adds outer(update, k) to S. An update depends linearly on the earlier ones, so all of them are the
        solution of one triangular system.
        """
        shape, weights, dtype = self._shape, self._weights, mixed.dtype
        queries, keys, values = mixed.tensor_split([shape.key_width, 2 * shape.key_width], dim=2)
        queries, keys = self._unit_heads(queries) * shape.key_size**-0.5, self._unit_heads(keys)
        values = torch.unflatten(values, 2, (shape.value_heads, -1)).transpose(1, 2)
        b, a = widened(ba).chunk(2, dim=2)
        strengths = b.sigmoid().mT[..., None]  # from here on, the heads come before the tokens
        logs = (weights.decay_rates * F.softplus(a + weights.dt_bias)).mT.double().cumsum(2)[..., None]
        from_start, between = logs.exp().to(dtype), (logs - logs.mT).clamp(max=0).exp().tril().to(dtype)
        system = (strengths * between * (keys @ keys.mT)).tril(-1)
        errors = strengths * (values - from_start * (keys @ state.to(dtype).mT))
        updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
        out = from_start * (queries @ state.to(dtype).mT) + (between * (queries @ keys.mT)) @ updates
        last = from_start[:, :, -1:] * state + (between[:, :, -1, :, None] * updates).mT @ keys
        return out.transpose(1, 2), last.to(state.dtype)

    def _unit_heads(self, x: Tensor) -> Tensor:
        """[sequences, tokens, key_width] -> [sequences, value_heads, tokens, key_size], each of length 1"""
        heads = torch.unflatten(x, 2, (self._shape.key_heads, -1)).transpose(1, 2)
        heads = heads * torch.rsqrt(heads.square().sum(3, keepdim=True) + L2_EPS)
        return heads.repeat_interleave(self._shape.value_heads // self._shape.key_heads, dim=1)


def _read(slots: Tensor, sources: Tensor) -> Tensor:
    """Copies of these slots, with zeros for NO_SLOT."""
    is_new = (sources == NO_SLOT).view(-1, *[1] * (slots.dim() - 1))
    return slots[sources.clamp(min=0)].masked_fill_(is_new, 0)


def _batches(starts: list[int]) -> Iterator[tuple[slice, slice]]:
    """Some chunks, and their rows. Neighbours of one row each come together, and any other chunk comes alone."""
    for count, alike in groupby(range(len(starts) - 1), lambda chunk: starts[chunk + 1] - starts[chunk]):
        chunks, most = list(alike), _MAX_SEQUENCES if count == 1 else 1
        for first in chunks[::most] if count else ():
            stop = min(first + most, chunks[-1] + 1)
            yield slice(first, stop), slice(starts[first], starts[stop])


def _pieces(targets: list[int]) -> Iterator[slice]:
    """Cuts a chunk's tokens after each that has a target, and into at most _MAX_TOKENS."""
    ends = [token + 1 for token, target in enumerate(targets) if target != NO_SLOT]
    for start, end in pairwise([0, *ends]):
        yield from (slice(first, min(first + _MAX_TOKENS, end)) for first in range(start, end, _MAX_TOKENS))
