"""Samples by Gumbel-max, with each row's vocabulary divided among programs, and with no sort and no atomics.

A token's weight is its probability over that of the likeliest, and top-k, top-p and min-p each come down to a least
weight. Three kernels find that, and do nothing for a row that has no cut. Two more find the best perturbed logit.

A run is the part of a row that one program takes. It is made of stripes from all over the vocabulary, so that every
run has about as many of the likely tokens, which have low ids. The kernels share these arguments:

    logits: [rows, VOCAB]                       settings: [rows, 6], as `Ops.sample` has them
    peaks: [rows, RUNS, _STRIPE]                the highest logit in each column of each run
    masses, counts: [rows, RUNS]                each run's weights over its own peak; the length of its shortlist
    shortlists: [rows, RUNS, STRIPES * _STRIPE] the weights in each run that may be above the cut
    bounds: [rows, 2]                           the highest logit, and the least weight that is kept

WIDE is RUNS, padded.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....protocol.generation import NO_TOKEN
from ..noise import GUMBEL_MULTIPLIERS
from .tiling import padded, warps_for

_STRIPE = tl.constexpr(64)
_MAX_STRIPES = 64  # in a run
_LOWEST = tl.constexpr(-3e38)  # the peak of no tokens; finite, so that it makes no NaN
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, GUMBEL_MULTIPLIERS)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """See `Ops.sample`. It takes `GumbelNoise`."""
    (rows, vocab_size), width = logits.shape, _STRIPE.value
    stripes = min(padded(triton.cdiv(vocab_size, width)), _MAX_STRIPES)
    runs = triton.cdiv(vocab_size, stripes * width)
    floats, ints = (partial(logits.new_empty, dtype=dtype) for dtype in (torch.float32, torch.int32))
    peaks, masses, counts = floats(rows, runs, width), floats(rows, runs), ints(rows, runs)
    shortlists, bounds = floats(rows, runs, stripes * width), floats(rows, 2)
    scores, candidates, tokens = floats(rows, runs), ints(rows, runs), ints(rows)
    sizes, warps = (vocab_size, runs, padded(runs), stripes), warps_for(stripes * width // 2)
    _survey[rows, runs](peaks, masses, logits, settings, *sizes, num_warps=warps)
    _shortlist[rows, runs](shortlists, counts, logits, settings, peaks, masses, *sizes, num_warps=warps)
    _cut[(rows,)](bounds, settings, peaks, masses, shortlists, counts, *sizes, num_warps=warps)
    _perturb[rows, runs](scores, candidates, logits, settings, bounds, *sizes, num_warps=warps)
    _pick[(rows,)](tokens, scores, candidates, *sizes[:3], num_warps=1)
    return tokens


@triton.jit
def _survey(
    peaks: tl.tensor,
    masses: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    VOCAB: tl.constexpr,
    RUNS: tl.constexpr,
    WIDE: tl.constexpr,
    STRIPES: tl.constexpr,
) -> None:
    """One program finds a run's peaks and its mass."""
    scale, top_k, top_p, min_p = _cuts(settings)
    if (top_k < VOCAB) | (top_p < 1) | (min_p > 0):
        x = _load_run(logits, VOCAB, RUNS, STRIPES)[1]
        run, own_peaks = tl.program_id(0) * RUNS + tl.program_id(1), tl.maximum(tl.max(x, 0), _LOWEST)
        tl.store(peaks + run * _STRIPE + tl.arange(0, _STRIPE), own_peaks)
        tl.store(masses + run, tl.sum(tl.exp((x - tl.max(own_peaks)) * scale)))


@triton.jit
def _shortlist(
    shortlists: tl.tensor,
    counts: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    VOCAB: tl.constexpr,
    RUNS: tl.constexpr,
    WIDE: tl.constexpr,
    STRIPES: tl.constexpr,
) -> None:
    """One program packs those of a run's weights that reach a rough cut, so that the exact one has few to go over."""
    scale, top_k, top_p, _ = _cuts(settings)
    if (top_k < VOCAB) | (top_p < 1):
        top, total, peak_weights = _read_survey(peaks, masses, scale, RUNS, WIDE)
        if top_k < VOCAB:  # a weight that k of the peaks reach, to its leading bits
            bits = 0
            for step in range(10):
                trial = bits | (1 << 29 >> step)
                if tl.sum((peak_weights >= tl.cast(trial, tl.float32, bitcast=True)).to(tl.float32)) >= top_k:
                    bits = trial
            rough = tl.cast(bits, tl.float32, bitcast=True)
        else:  # all that is lower cannot add up to the share that is cut
            rough = tl.minimum((1 - top_p) * total / VOCAB, 1)
        x = _load_run(logits, VOCAB, RUNS, STRIPES)[1]
        weights = tl.reshape(tl.exp((x - top) * scale), [STRIPES * _STRIPE])
        kept = (weights >= rough) & (weights > 0)
        run = tl.program_id(0).to(tl.int64) * RUNS + tl.program_id(1)
        tl.store(shortlists + run * STRIPES * _STRIPE + tl.cumsum(kept.to(tl.int32)) - 1, weights, kept)
        tl.store(counts + run, tl.sum(kept.to(tl.int32)))


@triton.jit
def _cut(
    bounds: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    shortlists: tl.tensor,
    counts: tl.tensor,
    VOCAB: tl.constexpr,
    RUNS: tl.constexpr,
    WIDE: tl.constexpr,
    STRIPES: tl.constexpr,
) -> None:
    """One program finds a row's bounds, from its shortlists."""
    scale, top_k, top_p, least = _cuts(settings)
    top = tl.full([], 0, tl.float32)
    if (top_k < VOCAB) | (top_p < 1) | (least > 0):
        top, total, _ = _read_survey(peaks, masses, scale, RUNS, WIDE)
        run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, WIDE)
        starts = shortlists + run * STRIPES * _STRIPE
        if (top_k < VOCAB) | (top_p < 1):
            lengths = tl.load(counts + run, tl.arange(0, WIDE) < RUNS, other=0)
            if top_k < VOCAB:
                kth = _threshold(starts, lengths, top_k, True)
                least, total = tl.maximum(least, kth), _mass(starts, lengths, kth, False)
            if top_p < 1:
                least = tl.maximum(least, _threshold(starts, lengths, top_p * total, False))
    tl.store(bounds + 2 * tl.program_id(0), top)
    tl.store(bounds + 2 * tl.program_id(0) + 1, least)


@triton.jit
def _perturb(
    scores: tl.tensor,
    candidates: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    bounds: tl.tensor,
    VOCAB: tl.constexpr,
    RUNS: tl.constexpr,
    WIDE: tl.constexpr,
    STRIPES: tl.constexpr,
) -> None:
    """One program finds a run's best token, after the cuts and with noise. scores, candidates: [rows, RUNS]."""
    row = tl.program_id(0)
    token, x = _load_run(logits, VOCAB, RUNS, STRIPES)
    is_broken = ~(x < float("inf"))
    if tl.load(settings + 6 * row) > 0:
        scale, _, _, _ = _cuts(settings)
        x, least = (x - tl.load(bounds + 2 * row)) * scale, tl.load(bounds + 2 * row + 1)
        if least > 0:
            x = tl.where(tl.exp(x) >= least, x, -float("inf"))
        x += _gumbel(token, tl.load(settings + 6 * row + 4), tl.load(settings + 6 * row + 5))
    best = tl.max(x)
    tl.store(scores + row * RUNS + tl.program_id(1), best)
    offered = tl.where(is_broken, _NO_TOKEN, tl.where(x == best, token, VOCAB))
    tl.store(candidates + row * RUNS + tl.program_id(1), tl.min(offered))


@triton.jit
def _pick(
    tokens: tl.tensor,
    scores: tl.tensor,
    candidates: tl.tensor,
    VOCAB: tl.constexpr,
    RUNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One program takes the best of a row's candidates, unless any of them is `NO_TOKEN`."""
    run, inside = tl.program_id(0) * RUNS + tl.arange(0, WIDE), tl.arange(0, WIDE) < RUNS
    own = tl.load(scores + run, inside, other=-float("inf"))
    offered = tl.load(candidates + run, inside, other=VOCAB)
    best = tl.where((own == tl.max(own)) | (offered == _NO_TOKEN), offered, VOCAB)
    tl.store(tokens + tl.program_id(0), tl.minimum(tl.min(best), VOCAB - 1))


@triton.jit
def _cuts(settings: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's row's inverse temperature, top_k, top_p and min_p."""
    own = settings + 6 * tl.program_id(0)
    return 1 / tl.maximum(tl.load(own), 1e-5), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)


@triton.jit
def _load_run(
    logits: tl.tensor, VOCAB: tl.constexpr, RUNS: tl.constexpr, STRIPES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's tokens, and their logits in float32. Both are [STRIPES, _STRIPE]."""
    token = (tl.arange(0, STRIPES)[:, None] * RUNS + tl.program_id(1)) * _STRIPE + tl.arange(0, _STRIPE)[None, :]
    x = tl.load(logits + tl.program_id(0).to(tl.int64) * VOCAB + token, token < VOCAB, other=-float("inf"))
    return token, x.to(tl.float32)


@triton.jit
def _read_survey(
    peaks: tl.tensor, masses: tl.tensor, scale: tl.tensor, RUNS: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's row's highest logit, the sum of its weights, and the weights of its peaks: [WIDE, _STRIPE]."""
    run, inside = tl.program_id(0) * RUNS + tl.arange(0, WIDE), tl.arange(0, WIDE) < RUNS
    own = tl.load(peaks + run[:, None] * _STRIPE + tl.arange(0, _STRIPE)[None, :], inside[:, None], other=-float("inf"))
    top = tl.max(own)
    weights = tl.exp((own - top) * scale)
    return top, tl.sum(tl.load(masses + run, inside, other=0) * tl.max(weights, 1)), weights


@triton.jit
def _threshold(starts: tl.tensor, lengths: tl.tensor, wanted: tl.tensor, BY_COUNT: tl.constexpr) -> tl.tensor:
    """The highest threshold at which the shortlisted weights that reach it still make up the `wanted` mass or count."""
    # Positive floats are ordered as their bits are, and those up to 1 have thirty, which are settled one by one.
    bits = 0
    for step in range(30):
        trial = bits | (1 << 29 >> step)
        if _mass(starts, lengths, tl.cast(trial, tl.float32, bitcast=True), BY_COUNT) >= wanted:
            bits = trial
    return tl.minimum(tl.cast(bits, tl.float32, bitcast=True), 1)


@triton.jit
def _mass(starts: tl.tensor, lengths: tl.tensor, least: tl.tensor, BY_COUNT: tl.constexpr) -> tl.tensor:
    """The sum, or the number, of the shortlisted weights that reach `least`."""
    sums = tl.full([starts.shape[0], _STRIPE], 0, tl.float32)
    for first in range(0, tl.max(lengths), _STRIPE):
        at = first + tl.arange(0, _STRIPE)[None, :]
        x = tl.load(starts[:, None] + at, at < lengths[:, None], other=0)
        sums += tl.where(x >= least, 1.0 if BY_COUNT else x, 0)
    return tl.sum(sums)


@triton.jit
def _gumbel(token: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    """Each token's noise, as `plain.sample.perturbed_logits` has it."""
    hashes = _mix(_mix(token.to(tl.uint32) ^ first_key.to(tl.uint32)) ^ second_key.to(tl.uint32))
    uniform = tl.minimum((hashes.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners have the smallest numbers, which 1 - uniform would round away. So those take log1p's series.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 1 / 64, series, -tl.log(1 - uniform)))


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ words >> 16) * _FIRST_MULTIPLIER
    words = (words ^ words >> 15) * _SECOND_MULTIPLIER
    return words ^ words >> 15
