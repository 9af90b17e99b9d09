"""Samples tokens without sorting the vocabulary: top-k, top-p and min-p each come down to a least weight.

One program does all of a row, with no atomics. So every rank of a worker samples the same token, in any batch.
A token's weight is its probability over that of the likeliest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiling import padded, warps_for

_MAX_RUN = 4096  # tokens that a program holds at once


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    tokens, run = logits.new_empty(rows, dtype=torch.int32), min(padded(vocab_size), _MAX_RUN)
    runs = padded(-(-vocab_size // run))
    _sample[(rows,)](
        logits, settings, torch.empty_like(logits), tokens, vocab_size, run, runs, num_warps=warps_for(run)
    )
    return tokens


@triton.jit(do_not_specialize=["settings"])
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """One program samples a row's token, as `Ops.sample` says.

    logits, scratch: [rows, VOCAB]. settings: [rows, 5]. tokens: [rows]. A greedy row reads its logits once. Any other
    reads them twice, and once or twice more for top-k or top-p.
    """
    row = tl.program_id(0).to(tl.int64)
    logits, scratch, settings = logits + row * VOCAB, scratch + row * VOCAB, settings + row * 5
    lane = tl.arange(0, RUN)

    # The highest logit in each lane, and the first run that has it.
    peaks, starts = tl.full([RUN], -float("inf"), tl.float32), tl.full([RUN], 0, tl.int32)
    for start in range(0, VOCAB, RUN):
        x = tl.load(logits + start + lane, start + lane < VOCAB, other=-float("inf"))
        peaks, starts = tl.where(x > peaks, x, peaks), tl.where(x > peaks, start, starts)
    top = tl.max(peaks)

    temperature = tl.load(settings)
    if temperature == 0:
        token = tl.min(tl.where(peaks == top, starts + lane, VOCAB - 1))
    else:
        top_k, top_p = tl.load(settings + 1), tl.load(settings + 2)
        least, uniform = tl.load(settings + 3), tl.load(settings + 4)
        scale = 1 / temperature
        # The exact threshold takes thirty passes, so they go over a shortlist: the weights above a rough threshold.
        if top_k < VOCAB:
            tl.store(scratch + lane, tl.exp((peaks - top) * scale), lane < VOCAB)
            rough = _threshold(scratch, min(RUN, VOCAB), top_k, True, RUN)  # k lanes have a weight this high
            count = _shortlist(logits, top, scale, rough, scratch, VOCAB, RUN)
            threshold = _threshold(scratch, count, top_k, True, RUN)
            if top_p < 1:
                wanted = top_p * _mass(scratch, count, threshold, False, RUN)
                threshold = tl.maximum(threshold, _threshold(scratch, count, wanted, False, RUN))
            least = tl.maximum(least, threshold)
        elif top_p < 1:
            total = tl.sum(_run_masses(logits, top, scale, 0.0, VOCAB, RUN, RUNS))
            rough = (1 - top_p) * total / VOCAB  # all that is lower cannot add up to the share that is cut
            count = _shortlist(logits, top, scale, tl.minimum(rough, 1), scratch, VOCAB, RUN)
            least = tl.maximum(least, _threshold(scratch, count, top_p * total, False, RUN))

        masses = _run_masses(logits, top, scale, least, VOCAB, RUN, RUNS)
        run, rest = _locate(masses, uniform * tl.sum(masses), RUNS)
        within, _ = _locate(_weights(logits, top, scale, least, run * RUN, VOCAB, RUN), rest, RUN)
        token = run * RUN + within
    tl.store(tokens + row, token)


@triton.jit
def _weights(
    logits: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    least: tl.tensor,
    start: tl.tensor,
    VOCAB: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The weights of the RUN tokens from `start`, with 0 for any that is below `least`."""
    token = start + tl.arange(0, RUN)
    weights = tl.exp((tl.load(logits + token, token < VOCAB, other=-float("inf")) - top) * scale)
    return tl.where(weights >= least, weights, 0)


@triton.jit
def _run_masses(
    logits: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    least: tl.tensor,
    VOCAB: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> tl.tensor:
    """The sum of each run's weights that reach `least`: [RUNS]."""
    masses = tl.full([RUNS], 0, tl.float32)
    for start in range(0, VOCAB, RUN):
        mass = tl.sum(_weights(logits, top, scale, least, start, VOCAB, RUN))
        masses = tl.where(tl.arange(0, RUNS) == start // RUN, mass, masses)
    return masses


@triton.jit
def _shortlist(
    logits: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    least: tl.tensor,
    shortlist: tl.tensor,
    VOCAB: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Packs the weights that reach `least` into `shortlist`, and returns their number."""
    tl.debug_barrier()  # the other threads have finished with what was there
    count = 0
    for start in range(0, VOCAB, RUN):
        weights = _weights(logits, top, scale, least, start, VOCAB, RUN)
        kept = (weights > 0).to(tl.int32)
        tl.store(shortlist + count + tl.cumsum(kept) - 1, weights, weights > 0)
        count += tl.sum(kept)
    return count


@triton.jit
def _threshold(
    weights: tl.tensor, count: tl.tensor, wanted: tl.tensor, BY_COUNT: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """The highest threshold at which the weights that reach it still make up the `wanted` mass or count."""
    tl.debug_barrier()  # the other threads have written their weights
    # Positive floats are ordered as their bits are, and those up to 1 have thirty, which are settled one by one.
    bits = 0
    for step in range(30):
        trial = bits | (1 << 29 >> step)
        if _mass(weights, count, tl.cast(trial, tl.float32, bitcast=True), BY_COUNT, RUN) >= wanted:
            bits = trial
    return tl.minimum(tl.cast(bits, tl.float32, bitcast=True), 1)


@triton.jit
def _mass(
    weights: tl.tensor, count: tl.tensor, least: tl.tensor, BY_COUNT: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """The sum, or the number, of those of the first `count` weights that reach `least`."""
    sums = tl.full([RUN], 0, tl.float32)
    for start in range(0, count, RUN):
        at = start + tl.arange(0, RUN)
        x = tl.load(weights + at, at < count, other=0)
        sums += tl.where(x >= least, 1.0 if BY_COUNT else x, 0)
    return tl.sum(sums)


@triton.jit
def _locate(weights: tl.tensor, point: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The index of the weight that `point` falls in when they are laid end to end, and how far into it.

    Weights of zero are skipped, so rounding cannot select a token that is ruled out.
    """
    index = tl.arange(0, COUNT)
    first_past = tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > point), index, COUNT))
    found = tl.minimum(first_past, tl.max(tl.where(weights > 0, index, 0)))
    return found, point - tl.sum(tl.where(index < found, weights, 0))
