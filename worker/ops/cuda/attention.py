"""Paged attention: divides a step's rows among programs on the host, and launches `attention_kernels`.

A grid depends only on the number of rows, and its programs take their work from the plan. So one graph serves any mix
of prefill and decode, as the contexts grow.
"""

import math

import numpy as np
import torch
import triton
from torch import Tensor

from .. import AttentionMetadata, AttentionShape, LayerKV
from ..arrays import Ints
from ..plain.attention import FP8
from . import attention_kernels as kernels
from .device import DeviceProperties
from .rotary import rotate_and_store
from .tiling import LEAST_DOT, Launcher, Tiling, Tunable, padded, tilings, unspilled, uses_tensor_cores

FIXED_SPAN = 512
"""Under `--reproducible`, each span of this many keys has a softmax of its own, in prefill and in decode alike."""

_FIXED_SPAN_PARTS = 4096  # the most spans whose results a step keeps; rows past that are attended as prefill
_SPAN_STEP = 128  # spans are multiples of this, as of any tiling's keys
_MAX_SPANS = 64  # of one context, unless they are fixed
_PROGRAMS_PER_SM = 16  # more than run at once, so that those with short spans make way for others
MAX_DECODE_TOKENS = 8  # a sequence with no more rows than this, as with drafts, has them attended one by one
_MERGED_NUMBERS = 4096  # of spans' results, at a time
_TILE_ROWS = 128  # pairs of a token and a head in a planned tile; a tiling with fewer takes a tile in parts


class SpanPlanner:
    """What paged and latent attention share: the plan of a step's tiles and spans, and the merging of those spans."""

    max_grid_height = 65_535
    """CUDA's limit. The self-check lowers it, so that each program takes several pieces of work, as in a large step."""

    def __init__(self, tile_tokens: int, wanted_spans: int, reproducible: bool) -> None:
        """`wanted_spans` is how many it takes to fill the card."""
        self._tile_tokens, self._wanted_spans = tile_tokens, wanted_spans
        self._fixed_span = FIXED_SPAN if reproducible else None
        self._max_parts = _FIXED_SPAN_PARTS if reproducible else 2 * wanted_spans

    def plan(self, counts: Ints, positions: Ints) -> Ints:
        """Cuts decoding rows' contexts into spans, and the other rows into tiles. The longest work comes first.

        `attention_kernels.read_plan` has the layout.
        """
        rows, tiles = positions.argsort()[::-1], []
        if len(positions) > len(counts):
            decodes = counts <= MAX_DECODE_TOKENS
            rows, tiles = rows[decodes.repeat(counts)[rows]], self._tiles(counts, decodes)
        last_keys = positions[rows]
        span = self._fixed_span or self._balanced_span(last_keys)
        spans = last_keys // span + 1
        ends = spans.cumsum()
        if len(ends) and ends[-1] > self._max_parts:
            overflowing = (ends > self._max_parts) & (spans > 1)
            tiles += [number for row in rows[overflowing].tolist() for number in (row, 1)]
            rows, spans = rows[~overflowing], spans[~overflowing]
            ends = spans.cumsum()
        item_rows, split_ends = rows.repeat(spans), ends[spans > 1]
        items = np.empty((len(item_rows), 2), np.int32)
        items[:, 0], items[:, 1] = item_rows, (np.arange(len(items)) - (ends - spans).repeat(spans)) * span
        header = [len(tiles) // 2, len(items), len(split_ends), span, *tiles, 0]
        return np.concatenate([header, split_ends, items.ravel()], dtype=np.int32)

    def max_plan_size(self, rows: int) -> int:
        return 5 + 3 * rows + 2 * self._max_parts

    def _has_tiles(self, rows: int) -> bool:
        """Whether a plan for so many rows can have any."""
        return rows > MAX_DECODE_TOKENS or self._fixed_span is not None

    def _tile_programs(self, rows: int) -> int:
        sequences = min(rows // (MAX_DECODE_TOKENS + 1), 16)  # each of which may end in a partial tile
        return min(triton.cdiv(rows, self._tile_tokens) + sequences, self.max_grid_height)

    def _span_programs(self, rows: int) -> int:
        return min(rows * _MAX_SPANS, min(rows, 512) + self._wanted_spans, self.max_grid_height)

    def _empty_spans(self, out: Tensor) -> tuple[Tensor, ...]:
        """The kernels' `parts`, `peaks` and `totals`. out: [rows, heads, size]"""
        shapes = out.shape[1:], out.shape[1:2], out.shape[1:2]
        return tuple(out.new_empty(self._max_parts, *shape, dtype=torch.float32) for shape in shapes)

    def _merge_spans(self, out: Tensor, spans: tuple[Tensor, ...], plan: Tensor, sinks: Tensor | None) -> None:
        rows, heads, size = out.shape
        kernels.merge_spans[heads, min(rows, self._wanted_spans, 64, self.max_grid_height)](
            *(out, *spans, plan, sinks),
            *(heads, size, padded(size), 1 if self._fixed_span else min(_MERGED_NUMBERS // padded(size), 16)),
            num_warps=1 if self._fixed_span else 4,
            enable_fp_fusion=False,
        )

    def _balanced_span(self, last_keys: Ints) -> int:
        """A span that gives the card enough programs of about equal work, for contexts that come longest first."""
        if not (rows := len(last_keys)):
            return _SPAN_STEP
        keys = max((int(last_keys.sum()) + rows) / self._wanted_spans, (int(last_keys[0]) + 1) / _MAX_SPANS)
        return int(-(-keys // _SPAN_STEP)) * _SPAN_STEP

    def _tiles(self, counts: Ints, decodes: np.typing.NDArray[np.bool_]) -> list[int]:
        """The first row and the number of tokens of each tile, in one list. A sequence's last tile comes first."""
        tiles: list[int] = []
        for count, end in zip(counts[~decodes].tolist(), counts.cumsum()[~decodes].tolist(), strict=True):
            for first in reversed(range(end - count, end, self._tile_tokens)):
                tiles += first, min(end - first, self._tile_tokens)
        return tiles


class CudaAttention(SpanPlanner):
    """`PagedAttention` on a GPU. A layer's keys and values are each [blocks, kv_heads, BLOCK_SIZE, head_size]."""

    def __init__(
        self,
        shape: AttentionShape,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        properties: DeviceProperties,
        reproducible: bool,
        launcher: Launcher,
    ) -> None:
        self._shape, self._properties, self._launcher = shape, properties, launcher
        # One program takes several of the heads that share their keys, and so reads those keys once for them all.
        group = shape.heads // shape.kv_heads
        self._together = max(count for count in range(1, LEAST_DOT + 1) if group % count == 0)
        self._head_groups = shape.heads // self._together
        wanted_spans = triton.cdiv(_PROGRAMS_PER_SM * properties.num_sms, self._head_groups)
        super().__init__(_TILE_ROWS // self._together, wanted_spans, reproducible)
        decode, prefill = _tilings(shape.head_size, dtype, kv_dtype, properties, reproducible)
        key, name = ["HEADS", "KV_HEADS", "SIZE"], "attention of {} and {} heads of {}".format(*shape)
        self._decode = Tunable(f"decode {name}", kernels.decode, decode, key)
        self._prefill = Tunable(f"prefill {name}", kernels.prefill, prefill, [*key, "SPAN"])

    def rotate_and_store(self, qkv: Tensor, cos_sin_cache: Tensor, kv: LayerKV, metadata: AttentionMetadata) -> None:
        rotate_and_store(self._shape, qkv, cos_sin_cache, kv, metadata)

    def attend(
        self,
        qkv: Tensor,
        kv: LayerKV,
        metadata: AttentionMetadata,
        window: int,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The rows that pad a batch are in no plan, so their results are whatever the memory held."""
        rows, (heads, _, size) = qkv.shape[0], self._shape
        out = qkv.new_empty(rows, heads, size)
        inputs = self._inputs(qkv, kv, metadata, window, scale or size**-0.5, sinks)

        def prefill_grid(tiling: Tiling) -> tuple[int, int]:
            parts_of_tile = triton.cdiv(self._tile_tokens, tiling["ROWS"] // self._together)
            return self._head_groups * parts_of_tile, self._tile_programs(rows)

        if self._has_tiles(rows):
            self._launcher(self._prefill, prefill_grid, (out,), *inputs)
        spans = self._empty_spans(out)
        self._launcher(self._decode, lambda _: (self._head_groups, self._span_programs(rows)), (out, *spans), *inputs)
        self._merge_spans(out, spans, metadata.plan, sinks)
        return out.flatten(1)

    def _inputs(
        self, qkv: Tensor, kv: LayerKV, metadata: AttentionMetadata, window: int, scale: float, sinks: Tensor | None
    ) -> tuple[object, ...]:
        """The arguments that the kernels for prefill and for decode share."""
        if kv.keys.dtype == torch.uint8 and self._properties.converts_fp8:
            kv = LayerKV(kv.keys.view(FP8), kv.values.view(FP8))
        width = metadata.block_tables.shape[1]
        binding_window = window if window < width * kv.keys.shape[2] else None
        size = self._shape.head_size
        constants = scale * math.log2(math.e), qkv.shape[1] // size, *self._shape, max(padded(size), LEAST_DOT)
        places = metadata.positions, metadata.req_indices, metadata.block_tables, metadata.plan, metadata.last_keys
        return qkv, *kv, *places, width, binding_window, sinks, *constants, self._together, self._fixed_span


def _tilings(
    head_size: int, dtype: torch.dtype, kv_dtype: torch.dtype, properties: DeviceProperties, reproducible: bool
) -> tuple[list[Tiling], list[Tiling]]:
    """The tilings for decode, which is bound by memory, and for prefill, which is bound by arithmetic.

    Keys are found through the block table, so it takes two stages to load one tile ahead. A default fits in the 99 KiB
    of shared memory of sm_89, and up to sm_100 it spills no register at a head size of 128. Except on sm_90 and sm_100
    the queries take registers too, which leaves room for fewer keys.
    """
    keys = 64 if 90 <= properties.capability < 120 else 32
    if not uses_tensor_cores(dtype, properties):
        decode, prefill = [(16, 16, 4, 1)], [(16, 16, 4, 1) if reproducible else (32, 16, 8, 1)]
    elif head_size > 256:
        prefill = [(32, 16, 8, 3), (32, 32, 8, 3), (64, 32, 8, 3)][: 1 if reproducible else None]
        decode = prefill if reproducible else [(16, 16, 8, 3), (16, 32, 4, 3), (16, 32, 8, 5)]
    elif reproducible:
        # One default for both, so that their instructions are the same. The running softmax moves on a tile of keys at
        # a time, so no candidate may change that size.
        rows = 128  # with wide heads, fewer rows or keys keep prefill's two softmaxes from spilling
        if head_size > 128:
            rows, keys = 64 if keys == 64 else 32, 32
        elif keys == 32 and properties.capability != 80 and kv_dtype != FP8 and head_size > 64:
            keys = 16
        prefill = [(rows, keys, 8, 3), (rows, keys, 8, 5), (rows // 2, keys, 4, 5)]
        decode = [*prefill, (16, keys, 4, 5)]
    elif head_size > 128:
        decode = [(16, 32, 4, 3), (16, 64, 4, 3), (16, 32, 4, 5)]
        prefill = [(64, 32, 4, 3), (128, 32, 8, 3), (128, 64, 8, 3)]
    else:
        decode = [(16, 64, 4, 5), (16, 64, 4, 3), (16, 128, 4, 3), (16, 32, 2, 5), (64, 64, 4, 5)]
        prefill = [(128, keys, 8, 3), (128, keys, 8, 5), (128, 2 * keys, 8, 3), (128, 2 * keys, 8, 5), (64, 64, 4, 3)]
        return unspilled(tilings("ROWS KEYS", *decode)), tilings("ROWS KEYS", *prefill)
    return tilings("ROWS KEYS", *decode), tilings("ROWS KEYS", *prefill)
