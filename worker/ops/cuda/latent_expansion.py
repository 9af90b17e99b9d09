"""The expanded form of latent attention, in which a prompt's new tokens attend to each other through torch's attention.

With keys and values made from the latents, a query and a key take about a third of the absorbed form's arithmetic.
Only the step's own rows are expanded, so every size follows from the number of rows, and a graph can replay it. What a
chunk finds in the cache is read in the absorbed form, and the two softmaxes are merged.

The rows are cut into segments, which are in turn a gap and an expanded chunk. A plan starts with their `bounds`: the
first row of each and the end of the last, and then the keys that each has. A gap has none, so it costs next to nothing.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from ..arrays import Ints
from ..latent import LatentShape
from .tiling import padded, warps_for

_SEGMENTS = 16  # torch launches programs for each as if it had all the rows, so only the longest chunks are expanded
_HEADS_PER_PROGRAM = 8
_BOUNDS, _LOG2_E = tl.constexpr(_SEGMENTS), tl.constexpr(math.log2(math.e))

BOUNDS_SIZE = 2 * _SEGMENTS + 4
"""With padding, so that the rest of a plan starts at a multiple of 16 bytes."""


def plan_bounds(counts: Ints, eligible: np.typing.NDArray[np.bool_]) -> Ints:
    """The bounds that expand the longest of the eligible chunks. `counts` has each chunk's rows."""
    bounds = np.zeros(BOUNDS_SIZE, np.int32)
    if len(chunks := eligible.nonzero()[0]):
        chunks = np.sort(chunks[counts[chunks].argsort()[-_SEGMENTS // 2 :]])
        ends, used = counts.cumsum()[chunks], 2 * len(chunks)
        bounds[1:used:2], bounds[2 : used + 1 : 2], bounds[used : _SEGMENTS + 1] = ends - counts[chunks], ends, ends[-1]
        bounds[_SEGMENTS + 2 :: 2][: len(chunks)] = counts[chunks]
    return bounds


def attend_expanded(
    shape: LatentShape, queries: Tensor, entries: Tensor, expansion: Tensor, bounds: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Attends each expanded chunk to itself. entries: [rows, cached_size], the rows' own.

    Returns [rows, heads, query_size], which starts with the values, and the logs of the denominators: [heads, rows].
    """
    rows = len(queries)
    latents, turned = entries.tensor_split([shape.latent_size], dim=1)
    plain, values = F.linear(latents, expansion).view(rows, shape.heads, -1).tensor_split([shape.plain_size], dim=2)
    keys = torch.cat([plain, turned[:, None].expand(-1, shape.heads, -1)], dim=2)
    values = F.pad(values, (0, shape.query_size - shape.value_size))  # torch takes only one size for all three
    starts = bounds[: _SEGMENTS + 1]
    results, log_totals = varlen_attn(
        *(queries.view(keys.shape), keys, values, starts, starts, rows, rows),
        return_aux=AuxRequest(lse=True),
        scale=scale,
        window_size=(-1, 0),
        seqused_k=bounds[_SEGMENTS + 1 :][:_SEGMENTS],
    )
    return results, log_totals


def merge_into(out: Tensor, log_totals: Tensor, own: tuple[Tensor, Tensor], positions: Tensor, bounds: Tensor) -> None:
    """Adds what `attend_expanded` gave to out: [rows, heads, value_size], which covers the cached tokens."""
    (rows, heads, size), (results, own_log_totals) = out.shape, own
    merge_expanded[rows, triton.cdiv(heads, _HEADS_PER_PROGRAM)](
        *(out, log_totals, results.contiguous(), own_log_totals.contiguous(), positions, bounds),
        *(heads, size, results.shape[2], padded(size), _HEADS_PER_PROGRAM),
        num_warps=warps_for(_HEADS_PER_PROGRAM * padded(size)),
    )


@triton.jit
def expanded_rows_before(bounds: tl.tensor, row: tl.tensor) -> tl.tensor:
    """How many rows of its chunk come before this one, or -1 if that chunk is not expanded."""
    chunk = tl.arange(0, _BOUNDS // 2)
    firsts, ends = tl.load(bounds + 2 * chunk + 1), tl.load(bounds + 2 * chunk + 2)
    return tl.max(tl.where((firsts <= row) & (row < ends), row - firsts, -1), 0)


@triton.jit(do_not_specialize=["positions"])
def merge_expanded(
    out: tl.tensor,
    log_totals: tl.tensor,
    own: tl.tensor,
    own_log_totals: tl.tensor,
    positions: tl.tensor,
    bounds: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    OWN_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """One program weighs TOGETHER heads of an expanded row's two results by their softmaxes' denominators.

    out: [rows, HEADS, SIZE]. log_totals: [rows, HEADS], to base 2. own: [rows, HEADS, OWN_SIZE]. own_log_totals:
    [HEADS, rows], to base e. The first two were never written if nothing was cached before the chunk.
    """
    row = tl.program_id(0)
    before = expanded_rows_before(bounds, row)
    if before >= 0:
        head, lane = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None], tl.arange(0, LANES)[None, :]
        pair, inside = row.to(tl.int64) * HEADS + head, (head < HEADS) & (lane < SIZE)
        has_cached = tl.load(positions + row) > before
        cached = tl.load(out + pair * SIZE + lane, inside & has_cached, other=0).to(tl.float32)
        cached_total = tl.load(log_totals + pair, (head < HEADS) & has_cached, other=-1e30)
        own_total = tl.load(own_log_totals + head * tl.num_programs(0) + row, head < HEADS, other=0) * _LOG2_E
        higher = tl.maximum(cached_total, own_total)
        old, new = tl.exp2(cached_total - higher), tl.exp2(own_total - higher)
        result = tl.load(own + pair * OWN_SIZE + lane, inside, other=0).to(tl.float32)
        tl.store(out + pair * SIZE + lane, (old * cached + new * result) / (old + new), inside)
