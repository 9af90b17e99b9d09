"""The kernels of `CudaExperts`. They share these arguments:

    expert_ids: [rows, TOP_K], so one for each pick      order: [picks], the picks sorted by expert
    ends: [held], where each expert's end in `order`     places: [picks], where each pick is in `order`

The `held` experts are those from `first_held`. Picks of any other come last in `order`.
"""

import triton
import triton.language as tl

from .pointwise import activate
from .product import multiply_tile, place_in_bands


@triton.jit(do_not_specialize=["picks", "first_held"])
def sort_picks(
    order: tl.tensor,
    places: tl.tensor,
    ends: tl.tensor,
    expert_ids: tl.tensor,
    picks: tl.tensor,
    first_held: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """One program places the picks of one expert, after counting all that go before. The last takes those not held."""
    own, held = tl.program_id(0), tl.num_programs(0) - 1
    earlier = tl.full([LANES], 0, tl.int32)
    for first in range(0, picks, LANES):
        earlier += (_sort_keys(expert_ids, first + tl.arange(0, LANES), picks, first_held, held) < own).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, picks, LANES):
        pick = first + tl.arange(0, LANES)
        is_own = _sort_keys(expert_ids, pick, picks, first_held, held) == own
        place = end + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(order + place, pick, is_own)
        tl.store(places + pick, place, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(ends + own, end, own < held)


@triton.jit
def _sort_keys(
    expert_ids: tl.tensor, pick: tl.tensor, picks: tl.tensor, first_held: tl.tensor, held: tl.tensor
) -> tl.tensor:
    """Each pick's expert among those held. It is `held` for any other expert, and more for a pick past the last."""
    expert = tl.load(expert_ids + pick, pick < picks, other=0) - first_held
    return tl.where(pick < picks, tl.where((expert >= 0) & (expert < held), expert, held), held + 1)


@triton.jit(do_not_specialize=["picks", "first_held", "held"])
def multiply_picks(
    y: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor | None,
    weight: tl.tuple,
    expert_ids: tl.tensor,
    order: tl.tensor | None,
    ends: tl.tensor | None,
    picks: tl.tensor,
    first_held: tl.tensor,
    held: tl.tensor,
    HELD_LANES: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_LANES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program multiplies up to ROWS picks of one expert by COLUMNS of its outputs.

    With an ACTIVATION, x is [rows, inputs], the columns are gates and their ups by turns, and y is half as wide.
    Otherwise x is [picks, inputs]. y: [picks, outputs]. With no `order`, the step has at most ROWS rows.
    """
    column_tiles = tl.cdiv(weight.outputs, COLUMNS)
    tile, column_tile = place_in_bands(tl.num_programs(0) // column_tiles, column_tiles)
    if order is None:
        expert, pick = _unsorted_tile(expert_ids, picks, tile, TOP_K, TOP_LANES, ROWS)
        expert -= first_held
    else:
        expert, pick = _sorted_tile(order, ends, held, tile, HELD_LANES, ROWS)
    if (expert >= 0) & (expert < held):
        PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
        PICKS_PER_ROW: tl.constexpr = 1 if ACTIVATION is None else TOP_K
        WIDTH: tl.constexpr = COLUMNS // PARTS
        width, lane = weight.outputs // PARTS, tl.arange(0, COLUMNS)
        output = lane % PARTS * width + tl.minimum(column_tile * WIDTH + lane // PARTS, width - 1)
        row, x_rows = tl.where(pick >= 0, pick // PICKS_PER_ROW, -1), picks // PICKS_PER_ROW
        sums = multiply_tile(weight, expert, output, x, x_scales, x_rows, row, 0, weight.inputs, DEPTH)
        results = tl.trans(sums.to(y.dtype.element_ty))
        if ACTIVATION is not None:
            gates, ups = tl.split(tl.reshape(results, ROWS, WIDTH, 2))
            results = activate(gates.to(tl.float32), ups.to(tl.float32), ACTIVATION)
        column = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(y + pick[:, None].to(tl.int64) * width + column, results, (pick[:, None] >= 0) & (column < width))


@triton.jit
def _unsorted_tile(
    expert_ids: tl.tensor,
    picks: tl.tensor,
    tile: tl.tensor,
    TOP_K: tl.constexpr,
    TOP_LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """There is a tile for each pick, and that of an expert's first pick takes all of them.

    Returns the tile's expert, which is -1 for a later pick, and each row's pick of that expert, or -1.
    """
    place = tl.arange(0, TOP_LANES)[None, :]
    pick = tl.arange(0, ROWS)[:, None] * TOP_K + place
    expert = tl.load(expert_ids + tile)
    same = tl.load(expert_ids + pick, (place < TOP_K) & (pick < picks), other=-1) == expert
    return tl.where(tl.min(tl.where(same, pick, picks)) == tile, expert, -1), tl.max(tl.where(same, pick, -1), 1)


@triton.jit
def _sorted_tile(
    order: tl.tensor, ends: tl.tensor, held: tl.tensor, tile: tl.tensor, LANES: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """Each expert's picks are cut into tiles, and these are numbered through.

    Returns which of the held experts a tile has, or more if it is past the last, and its picks, padded with -1.
    """
    each = tl.arange(0, LANES)
    stops, starts = tl.load(ends + each, each < held, other=0), tl.load(ends + each - 1, (each > 0) & (each < held), 0)
    tiles = tl.cdiv(stops - starts, ROWS)
    tile_ends = tl.cumsum(tiles)
    expert = tl.sum((tile_ends <= tile).to(tl.int32))
    place = tl.sum(tl.where(each == expert, starts + (tile - tile_ends + tiles) * ROWS, 0)) + tl.arange(0, ROWS)
    return expert, tl.load(order + place, place < tl.sum(tl.where(each == expert, stops, 0)), other=-1)


@triton.jit(do_not_specialize=["first_held", "held"])
def add_picks(
    y: tl.tensor,
    results: tl.tensor,
    places: tl.tensor | None,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    first_held: tl.tensor,
    held: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program computes LANES columns of the weighted sum of a row's picks.

    y: [rows, WIDTH]. results: [picks, WIDTH], by pick, or as in `order` if there are `places`. weights: [picks].
    """
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.full([LANES], 0, tl.float32)
    for each in tl.static_range(TOP_K):
        pick = row * TOP_K + each
        expert = tl.load(expert_ids + pick) - first_held
        place = pick if places is None else tl.load(places + pick).to(tl.int64)
        result = tl.load(results + place * WIDTH + column, (column < WIDTH) & (expert >= 0) & (expert < held), other=0)
        total = tl.fma(result.to(tl.float32), tl.load(weights + pick), total)
    tl.store(y + row * WIDTH + column, total, column < WIDTH)
