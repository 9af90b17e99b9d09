"""The Triton kernels of the gated delta rule. They compute in float32, and never add across rows.

A *run* is three numbers of the plan: a chunk, and the first row and the end of some of its rows. What passes between
the kernels lies in another order than the step's rows, since the chunked form wants its runs side by side. `places`
has each row's place in that order. `starts`, `sources` and `targets` are those of `StateMetadata`.
"""

import triton
import triton.language as tl

from ..gated_delta import L2_EPS
from ..state import NO_SLOT
from .pointwise import sigmoid

_L2_EPS, _NO_SLOT = tl.constexpr(L2_EPS), tl.constexpr(NO_SLOT)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["sources", "targets"])
def convolve(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    strengths: tl.tensor,
    qkvz: tl.tensor,
    ba: tl.tensor,
    weights: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    windows: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    row_chunks: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program convolves ROWS rows of one head: a query or a key, which it normalises, or a value, with its gates.

    It writes the windows of all targets but a chunk's last, which may be the source that other programs are reading.
    queries, keys: [rows, KEY_HEADS, KEY_SIZE]. values: [rows, VALUE_HEADS, VALUE_SIZE]. log_decays, strengths: [rows,
    VALUE_HEADS]. weights: [TAPS, channels]. windows: [slots, TAPS - 1, channels].
    """
    key_width: tl.constexpr = KEY_HEADS * KEY_SIZE
    channels: tl.constexpr = 2 * key_width + VALUE_HEADS * VALUE_SIZE
    width: tl.constexpr = channels + VALUE_HEADS * VALUE_SIZE
    head, lane = tl.program_id(1), tl.arange(0, LANES)[None, :]
    value_head = head - 2 * KEY_HEADS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = row < rows
    if value_head < 0:
        channel, is_lane = head * KEY_SIZE + lane, lane < KEY_SIZE
    else:
        channel, is_lane = 2 * key_width + value_head * VALUE_SIZE + lane, lane < VALUE_SIZE
    inside = is_row & is_lane
    chunk = tl.load(row_chunks + row, is_row, other=0)
    earlier = row - tl.load(starts + chunk)  # rows of its chunk
    source = tl.load(sources + chunk).to(tl.int64)
    target = tl.load(targets + row, row + 1 < tl.load(starts + chunk + 1), other=_NO_SLOT).to(tl.int64)
    sums = tl.full([ROWS, LANES], 0, tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        in_step = qkvz + (row - back).to(tl.int64) * width
        in_window = windows + (source * (TAPS - 1) + earlier + tap) * channels
        is_held = (earlier >= back) | (source != _NO_SLOT)
        x = tl.load(tl.where(earlier >= back, in_step, in_window) + channel, inside & is_held, other=0)
        sums = tl.fma(x.to(tl.float32), tl.load(weights + tap * channels + channel, is_lane, other=0), sums)
        if tap > 0:
            tl.store(windows + (target * (TAPS - 1) + tap - 1) * channels + channel, x, inside & (target != _NO_SLOT))
    mixed = sums * sigmoid(sums)
    place = tl.load(places + row, is_row, other=0).to(tl.int64)
    if value_head < 0:
        unit = mixed * tl.rsqrt(tl.sum(mixed * mixed, 1) + _L2_EPS)[:, None]
        tl.store(queries + place * key_width + channel, unit, inside & (head < KEY_HEADS))
        tl.store(keys + place * key_width + channel - key_width, unit, inside & (head >= KEY_HEADS))
    else:
        tl.store(values + (place * VALUE_HEADS + value_head) * VALUE_SIZE + lane, mixed, inside)
        b_at = ba + row.to(tl.int64) * (2 * VALUE_HEADS) + value_head
        a = tl.load(b_at + VALUE_HEADS, is_row, other=0).to(tl.float32) + tl.load(dt_bias + value_head)
        gate_at = place * VALUE_HEADS + value_head
        tl.store(log_decays + gate_at, tl.load(decay_rates + value_head) * _softplus(a), is_row)
        tl.store(strengths + gate_at, sigmoid(tl.load(b_at, is_row, other=0).to(tl.float32)), is_row)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e ** x). Where e ** -|x| is small, a series keeps the digits that adding 1 would lose."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit(do_not_specialize_on_alignment=["sources", "targets"])
def store_windows(
    windows: tl.tensor,
    qkvz: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program writes LANES channels of the window after a chunk's last row.

    windows: [slots, PAST, CHANNELS]. qkvz: [rows, WIDTH].
    """
    chunk, channel = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    first, end, inside = tl.load(starts + chunk), tl.load(starts + chunk + 1), channel < CHANNELS
    if first < end:
        source, target = tl.load(sources + chunk).to(tl.int64), tl.load(targets + end - 1).to(tl.int64)
        for kept in tl.static_range(PAST):  # oldest first, so that a window may move on in place
            row = end - PAST + kept
            in_step, in_window = (
                qkvz + row.to(tl.int64) * WIDTH,
                windows + ((source + 1) * PAST + row - first) * CHANNELS,
            )
            is_held = (row >= first) | (source != _NO_SLOT)
            x = tl.load(tl.where(row >= first, in_step, in_window) + channel, inside & is_held, other=0)
            tl.debug_barrier()
            tl.store(windows + (target * PAST + kept) * CHANNELS + channel, x, inside)


@triton.jit
def _slot_before(
    row: tl.tensor, chunk: tl.tensor, starts: tl.tensor, sources: tl.tensor, targets: tl.tensor
) -> tl.tensor:
    """The slot with the state before a run's first row. A run begins with its chunk, or after a row with a target."""
    return tl.load(tl.where(row == tl.load(starts + chunk), sources + chunk, targets + row - 1)).to(tl.int64)


@triton.jit(do_not_specialize_on_alignment=["sources", "targets"])
def recur(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    strengths: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    runs: tl.tensor,
    places: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """One program takes LINES rows of one head's matrix through a run's tokens, and holds them in registers meanwhile.

    out: as `values`. states: [slots, VALUE_HEADS, VALUE_SIZE, KEY_SIZE]. The others are as `convolve` wrote them.
    """
    run, head = runs + 3 * tl.program_id(2), tl.program_id(1)
    first, end = tl.load(run + 1), tl.load(run + 2)
    if first < end:
        line, lane = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, LANES)[None, :]
        is_line, is_lane = line < VALUE_SIZE, lane < KEY_SIZE
        slot_size: tl.constexpr = VALUE_HEADS * VALUE_SIZE * KEY_SIZE
        tile = states + (head * VALUE_SIZE + line) * KEY_SIZE + lane
        source = _slot_before(first, tl.load(run), starts, sources, targets)
        state = tl.load(tile + source * slot_size, is_line & is_lane & (source != _NO_SLOT), other=0)
        shift = (tl.load(places + first) - first).to(tl.int64)
        for row in range(first, end):
            key_at = ((row + shift) * KEY_HEADS + head // (VALUE_HEADS // KEY_HEADS)) * KEY_SIZE + lane
            gate_at = (row + shift) * VALUE_HEADS + head
            query = tl.load(queries + key_at, is_lane, other=0).to(tl.float32)
            key = tl.load(keys + key_at, is_lane, other=0).to(tl.float32)
            value = tl.load(values + gate_at * VALUE_SIZE + line, is_line, other=0).to(tl.float32)
            target, strength = tl.load(targets + row).to(tl.int64), tl.load(strengths + gate_at)
            state *= tl.exp(tl.load(log_decays + gate_at))
            state = tl.fma(strength * (value - tl.sum(state * key, 1, keep_dims=True)), key, state)
            tl.store(out + gate_at * VALUE_SIZE + line, scale * tl.sum(state * query, 1, keep_dims=True), is_line)
            if target != _NO_SLOT:
                tl.store(tile + target * slot_size, state, is_line & is_lane)


@triton.jit(do_not_specialize_on_alignment=["sources", "targets"])
def copy_states(
    copies: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    runs: tl.tensor,
    STORE: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program copies LANES numbers of the state before a run or, to STORE, writes those of the state after it.

    copies: [runs, SIZE]. states: [slots, SIZE].
    """
    run, at = runs + 3 * tl.program_id(1), tl.program_id(0) * LANES + tl.arange(0, LANES)
    first, end, inside = tl.load(run + 1), tl.load(run + 2), at < SIZE
    copy = copies + tl.program_id(1).to(tl.int64) * SIZE + at
    if first < end:
        if STORE:
            tl.store(states + tl.load(targets + end - 1).to(tl.int64) * SIZE + at, tl.load(copy, inside), inside)
        else:
            source = _slot_before(first, tl.load(run), starts, sources, targets)
            tl.store(copy, tl.load(states + source * SIZE + at, inside & (source != _NO_SLOT), other=0), inside)


@triton.jit
def gated_norm(
    out: tl.tensor,
    results: tl.tensor,
    chunked_results: tl.tensor,
    bounds: tl.tensor,
    qkvz: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RUNS: tl.constexpr,
    TOGETHER: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program does out = rms_norm(results) * silu(z) for TOGETHER heads of a row, and puts the row back in order.

    out and both results: [rows, HEADS, SIZE]. The places before bounds[RUNS] are those of `chunked_results`.
    qkvz: [rows, WIDTH], which ends with z.
    """
    row, place = tl.program_id(0).to(tl.int64), tl.load(places + tl.program_id(0)).to(tl.int64)
    head, lane = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None], tl.arange(0, LANES)[None, :]
    at, inside = head * SIZE + lane, (head < HEADS) & (lane < SIZE)
    held = tl.where(place < tl.load(bounds + RUNS), chunked_results, results)
    x = tl.load(held + place * (HEADS * SIZE) + at, inside, other=0).to(tl.float32)
    z = tl.load(qkvz + (row + 1) * WIDTH - HEADS * SIZE + at, inside, other=0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None] * tl.load(weight + lane, lane < SIZE, other=0)
    tl.store(out + row * (HEADS * SIZE) + at, normed * (z * sigmoid(z)), inside)
