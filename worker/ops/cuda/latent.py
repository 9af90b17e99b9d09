"""Latent attention on a GPU: plans a step as paged attention does, and launches `latent_kernels`."""

import math

import numpy as np
import torch
import triton
from torch import Tensor

from .. import AttentionMetadata
from ..arrays import Ints
from ..latent import LatentShape
from ..plain.attention import FP8, from_cached
from ..plain.latent import cache_places
from . import latent_kernels as kernels
from .attention import MAX_DECODE_TOKENS, SpanPlanner
from .device import DeviceProperties
from .latent_expansion import BOUNDS_SIZE, attend_expanded, merge_into, plan_bounds
from .tiling import LEAST_DOT, Launcher, Tiling, Tunable, padded, tilings, unspilled, uses_tensor_cores

_TILE_PAIRS = 64  # of a token and a head, in a planned tile
_PROGRAMS_PER_SM = 4  # few, since a span's result is as large as 28 tokens of the cache for each 16 heads
_ROTATED_HEADS = 16  # by one program


class CudaLatentAttention(SpanPlanner):
    """`PagedLatentAttention` on a GPU. Decoding rows, and all under `--reproducible`, take only the absorbed form."""

    least_expanded_rows = 513
    """A smaller step expands nothing, so that the graphs for decoding do not have that work in them."""

    def __init__(
        self,
        shape: LatentShape,
        expansion: Tensor,
        kv_dtype: torch.dtype,
        properties: DeviceProperties,
        reproducible: bool,
        launcher: Launcher,
        expands: bool,
    ) -> None:
        """`expansion` is on the device, in the activations' type. If it `expands`, prompts use torch's attention."""
        decode, prefill = _tilings(shape.heads, expansion.dtype, kv_dtype, properties, reproducible)
        wanted_spans = triton.cdiv(_PROGRAMS_PER_SM * properties.num_sms, triton.cdiv(shape.heads, decode[0]["PAIRS"]))
        super().__init__(max(_TILE_PAIRS // shape.heads, 1), wanted_spans, reproducible)
        self._shape, self._expansion, self._expands = shape, expansion, expands
        self._properties, self._launcher = properties, launcher
        self._lanes = max(padded(shape.latent_size), LEAST_DOT), max(padded(shape.rotary_size), LEAST_DOT)
        name, key = f"latent attention of {shape.heads} heads of {shape.latent_size}", ["HEADS", "LATENT"]
        self._decode = Tunable(f"decode {name}", kernels.decode_latents, decode, key)
        self._prefill = Tunable(f"prefill {name}", kernels.prefill_latents, prefill, key)
        products = [(32, 64, 64, 4, 3), (16, 64, 64, 4, 3), (64, 128, 64, 4, 3)]
        if not uses_tensor_cores(expansion.dtype, properties):
            products = [(16, 32, 32, 4, 2)]
        self._product_tilings = tilings("ROWS COLUMNS DEPTH", *products)

    def plan(self, counts: Ints, positions: Ints) -> Ints:
        """The bounds of the chunks to expand, and then the plan for the absorbed form."""
        eligible = (counts > MAX_DECODE_TOKENS) & self._expands_at(len(positions))
        return np.concatenate([plan_bounds(counts, eligible), super().plan(counts, positions)])

    def max_plan_size(self, rows: int) -> int:
        return BOUNDS_SIZE + super().max_plan_size(rows)

    def rotate_and_store(
        self,
        queries: Tensor,
        compressed: Tensor,
        norm_weight: Tensor,
        cos_sin_cache: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        places = metadata.positions, metadata.req_indices, metadata.block_tables, metadata.block_tables.stride(0)
        kernels.store_latents[len(queries), triton.cdiv(self._shape.heads, _ROTATED_HEADS)](
            *(queries, compressed, norm_weight, cos_sin_cache, cache, *places),
            *(*self._sizes(), self._shape.interleaved, _ROTATED_HEADS),
            num_warps=2,
        )

    def attend(self, queries: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float) -> Tensor:
        """The rows that pad a batch are in no plan, so their results are whatever the memory held."""
        shape, rows, bounds = self._shape, len(queries), metadata.plan[:BOUNDS_SIZE]
        to_keys, to_values = shape.split_expansion(self._expansion)
        absorbed = self._multiply(queries.view(rows, shape.heads, -1), to_keys)
        mixed, log_totals = self.attend_absorbed(absorbed, queries, cache, metadata, scale)
        out = self._multiply(mixed, to_values.mT)
        del absorbed, mixed  # a large step's take a gigabyte each
        if self._expands_at(rows):
            entries = from_cached(cache[cache_places(metadata)]).to(queries.dtype)
            own = attend_expanded(shape, queries, entries, self._expansion, bounds, scale)
            merge_into(out, log_totals, own, metadata.positions, bounds)
        return out.flatten(1)

    def attend_absorbed(
        self, absorbed: Tensor, queries: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The part of `attend` that reads the cache. Returns `mixed` and `log_totals`, as the kernels name them."""
        (rows, heads, _), (bounds, plan) = absorbed.shape, metadata.plan.tensor_split([BOUNDS_SIZE])
        mixed, log_totals = torch.empty_like(absorbed), absorbed.new_empty(rows, heads, dtype=torch.float32)
        if cache.dtype == torch.uint8 and self._properties.converts_fp8:
            cache = cache.view(FP8)
        places = metadata.positions, metadata.req_indices, metadata.block_tables, plan, metadata.block_tables.stride(0)
        inputs = absorbed, queries, cache, *places, scale * math.log2(math.e), *self._sizes(), self._fixed_span

        def prefill_grid(tiling: Tiling) -> tuple[int, int]:
            return triton.cdiv(self._tile_tokens * heads, tiling["PAIRS"]), self._tile_programs(rows)

        def decode_grid(tiling: Tiling) -> tuple[int, int]:
            return triton.cdiv(heads, tiling["PAIRS"]), self._span_programs(rows)

        if self._has_tiles(rows):
            self._launcher(self._prefill, prefill_grid, (mixed, log_totals), bounds if self._expands else None, *inputs)
        spans = self._empty_spans(mixed)
        self._launcher(self._decode, decode_grid, (mixed, *spans), *inputs)
        self._merge_spans(mixed, spans, plan, None)
        return mixed, log_totals

    def _expands_at(self, rows: int) -> bool:
        return self._expands and rows >= self.least_expanded_rows

    def _sizes(self) -> tuple[int, ...]:
        shape = self._shape
        return shape.heads, shape.query_size, shape.latent_size, shape.rotary_size, *self._lanes

    def _multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        """Multiplies the first numbers of each head by its own matrix. weights: [heads, inputs, outputs]"""
        (rows, _, width), (heads, inputs, outputs) = x.shape, weights.shape
        y = x.new_empty(rows, heads, outputs)
        if not self._fixed_span:
            torch.bmm(x[:, :, :inputs].transpose(0, 1), weights, out=y.transpose(0, 1))
            return y

        def grid(tiling: Tiling) -> tuple[int, int, int]:
            return triton.cdiv(rows, tiling["ROWS"]), triton.cdiv(outputs, tiling["COLUMNS"]), heads

        name = f"decode product of {heads} heads of {inputs} x {outputs} with the strides {weights.stride()}"
        tunable = Tunable(name, kernels.multiply_heads, self._product_tilings, ["INPUTS", "OUTPUTS"])
        self._launcher(tunable, grid, (y,), x, weights, rows, width, inputs, outputs, *weights.stride())
        return y


def _tilings(
    heads: int, dtype: torch.dtype, kv_dtype: torch.dtype, properties: DeviceProperties, reproducible: bool
) -> tuple[list[Tiling], list[Tiling]]:
    """The tilings for decode and for prefill. No default spills a register at a latent of 512.

    Two tiles of 64 latents, which Hopper's wide instruction needs, take 144 KiB of shared memory. Other cards get a
    default that fits in 99 KiB. So does an FP8 cache, whose tiles are widened in registers.
    """
    if not uses_tensor_cores(dtype, properties):
        decode = prefill = [(16, 16, 8, 1)]
    elif properties.capability == 90 and kv_dtype != FP8:
        prefill = [(32, 64, 8, 3), (64, 64, 8, 3), (16, 64, 4, 3)]
        decode = prefill if heads > 16 else [(16, 64, 4, 3), (16, 64, 8, 3), (16, 32, 4, 5), (16, 32, 4, 7)]
    else:
        decode = prefill = [(16, 32, 8, 3), (16, 32, 4, 3), (32, 32, 8, 3), (16, 32, 8, 5)]
    if reproducible:  # one default for both, and the same tiles of keys, by which the running softmax moves on
        decode = prefill = [each for each in dict.fromkeys(decode + prefill) if each[1] == decode[0][1]]
    default, *others = tilings("PAIRS KEYS", *prefill)
    limit = {} if kv_dtype == FP8 else {"maxnreg": 255}  # as in `unspilled`. With FP8, the limit itself makes a spill
    return unspilled(tilings("PAIRS KEYS", *decode)), [default | limit, *others]
