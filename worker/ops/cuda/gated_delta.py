"""The gated delta rule: divides a step's rows into runs on the host, and launches `gated_delta_kernels`.

Our kernel takes a token at a time, so its bits do not depend on how a sequence is cut into steps. fla-core's chunked
form takes 64 at a time on the tensor cores, but gives only the state at a run's end. So it is given the longest stretch
of a long chunk in which no state has to be stored. Our kernel does the leading rows before that stretch, and the
trailing rows after it. A *chunk* is one sequence's rows in a step, and has nothing to do with the chunked form.

A grid depends only on the number of rows, so one graph serves any mix of prefill and decode.
"""

import functools
import importlib.metadata
import logging
import pkgutil
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from ..arrays import Ints
from ..gated_delta import DeltaShape, DeltaState, DeltaWeights
from ..state import StateMetadata
from . import gated_delta_kernels as kernels
from .tiling import Launcher, Tunable, padded, tilings, unspilled, warps_for

log = logging.getLogger(__name__)

ChunkedRule: TypeAlias = Callable[..., tuple[Tensor, Tensor]]
"""fla-core's `chunk_gated_delta_rule`."""

ROWS_PER_CHUNKED_RUN = 256
"""A step may have one chunked run for each so many rows past its first. With fewer, the launches would not pay."""

_MAX_CHUNKED_RUNS = 16  # each costs two copies of a state, used or not
_LEAST_CHUNKED_ROWS = 64
_HEADS_PER_PROGRAM, _NUMBERS_PER_PROGRAM = 8, 1024


@functools.cache
def fla_version() -> str | None:
    """The version of fla-core, which is optional, or None if it is not installed."""
    try:
        return importlib.metadata.version("fla-core")
    except importlib.metadata.PackageNotFoundError:
        log.info("Gated delta layers will take prompts a token at a time. Install tokenyard[fla] for the chunked form.")
        return None


def chunked_rule() -> ChunkedRule:
    rule: ChunkedRule = pkgutil.resolve_name("fla.ops.gated_delta_rule:chunk_gated_delta_rule")
    return rule


class _Plan(NamedTuple):
    """The sizes of a plan's parts, which lie end to end. Each is a multiple of 4, so that all are aligned.

    A run is three numbers: its chunk, its first row and its end. Rows are reordered to put the chunked runs first, and
    a row's index in that order is its *place*.
    """

    bounds: int  # the place at which each chunked run begins, and then where the last ends
    chunked: int  # the chunked runs
    trailing: int  # for each of those, a run for the rest of its chunk
    row_chunks: int  # each row's chunk; 0 for padding
    places: int  # by row
    leading: int  # a run for each chunk, which is all of it unless it has a chunked run

    @classmethod
    def of(cls, rows: int) -> "_Plan":
        runs, rows = _MAX_CHUNKED_RUNS, 4 * cdiv(rows, 4)
        return cls(runs + 4, 3 * runs, 3 * runs, rows, rows, 3 * rows)


class CudaGatedDelta:
    """`GatedDelta` on a GPU. The rows that pad a batch are in no run, so their results are whatever the memory held."""

    def __init__(
        self,
        shape: DeltaShape,
        weights: DeltaWeights,
        device: torch.device,
        launcher: Launcher,
        chunked: ChunkedRule | None = None,
    ) -> None:
        self._shape, self._weights, self._launcher, self._chunked = shape, weights.on(device), launcher, chunked
        self._scale = shape.key_size**-0.5
        key = ["KEY_HEADS", "VALUE_HEADS", "KEY_SIZE", "VALUE_SIZE"]
        name = f"{shape.key_heads} heads of {shape.key_size} and {shape.value_heads} of {shape.value_size}"
        rows = unspilled(tilings("ROWS", (8, 4, 1), (16, 4, 1), (4, 2, 1), (32, 8, 1)))
        self._convolve = Tunable(f"delta convolution of {name}", kernels.convolve, rows, key)
        lines = min(max(4096 // padded(shape.key_size), 8), padded(shape.value_size))  # 32 numbers for each thread
        choices = [(lines, 4, 1), (max(lines // 2, 1), 4, 1), (max(lines // 4, 1), 1, 1), (2 * lines, 8, 1)]
        self._recur = Tunable(f"delta recurrence of {name}", kernels.recur, unspilled(tilings("LINES", *choices)), key)

    def plan(self, counts: Ints, target_rows: Ints, rows: int) -> Ints:
        sizes = _Plan.of(rows)
        plan = np.zeros(sum(sizes), np.int32)
        bounds, chunked, trailing, row_chunks, places, leading = np.split(plan, np.cumsum(sizes[:-1]))
        ends, chunks, leading = counts.cumsum(), np.arange(len(counts)), leading.reshape(-1, 3)[: len(counts)]
        leading[:, 0], leading[:, 1], leading[:, 2] = chunks, ends - counts, ends
        row_chunks[: counts.sum()], places[:rows] = chunks.repeat(counts), np.arange(rows)
        if runs := self._chunked_runs(row_chunks, target_rows, rows):
            is_chunked = np.zeros(rows, np.bool_)
            for at, (chunk, first, end) in enumerate(runs):
                chunked[3 * at :][:3], trailing[3 * at :][:3] = (chunk, first, end), (chunk, end, ends[chunk])
                leading[chunk, 2], is_chunked[first:end] = first, True
                bounds[at + 1 :] += end - first
            places[np.argsort(~is_chunked, kind="stable")] = np.arange(rows)
        return plan

    def max_plan_size(self, rows: int) -> int:
        return sum(_Plan.of(rows))

    def __call__(self, qkvz: Tensor, ba: Tensor, state: DeltaState, metadata: StateMetadata, plan: Tensor) -> Tensor:
        shape, (rows, width), chunks = self._shape, qkvz.shape, len(metadata.sources)
        sizes = _Plan.of(rows)
        bounds, chunked, trailing, row_chunks, places, leading = torch.split(plan[: sum(sizes)], list(sizes))
        inputs = self._convolved(qkvz, ba, state.window, metadata, row_chunks, places)

        def recur(results: Tensor, runs: Tensor, count: int) -> None:
            self._launcher(
                self._recur,
                lambda tiling: (cdiv(shape.value_size, tiling["LINES"]), shape.value_heads, count),
                (results,),
                *(*inputs, state.recurrent, *metadata, runs, places, self._scale, *shape[:4], padded(shape.key_size)),
            )

        results = chunked_results = torch.empty_like(inputs[2])
        recur(results, leading, min(chunks, rows))  # the metadata may have room for more chunks than there are rows
        if count := min(self._room_for_runs(rows), chunks):
            chunked_results = self._run_chunked(inputs, state.recurrent, metadata, chunked, bounds[: count + 1])
            recur(results, trailing, count)
        out, lanes = qkvz.new_empty(rows, shape.value_width), padded(shape.value_size)
        kernels.gated_norm[rows, cdiv(shape.value_heads, _HEADS_PER_PROGRAM)](
            *(out, results, chunked_results, bounds, qkvz, self._weights.norm, places, self._weights.eps),
            *(width, shape.value_heads, shape.value_size, _MAX_CHUNKED_RUNS, _HEADS_PER_PROGRAM, lanes),
            num_warps=warps_for(_HEADS_PER_PROGRAM * lanes),
        )
        return out

    def _room_for_runs(self, rows: int) -> int:
        return min((rows - 1) // ROWS_PER_CHUNKED_RUN, _MAX_CHUNKED_RUNS) if self._chunked else 0

    def _chunked_runs(self, row_chunks: Ints, target_rows: Ints, rows: int) -> list[tuple[int, int, int]]:
        """The longest stretches between targets, one at most from each chunk, in the order of their rows."""
        if not (room := self._room_for_runs(rows)):
            return []
        ends = target_rows + 1
        lengths = np.diff(ends, prepend=0)  # no stretch crosses chunks, since a chunk's last row has a target
        long = np.flatnonzero(lengths >= _LEAST_CHUNKED_ROWS)
        by_chunk: dict[int, tuple[int, int, int]] = {}
        for length, end in sorted(zip(lengths[long].tolist(), ends[long].tolist(), strict=True), reverse=True):
            chunk = int(row_chunks[end - 1])
            by_chunk.setdefault(chunk, (chunk, end - length, end))
        return sorted(list(by_chunk.values())[:room])

    def _convolved(
        self, qkvz: Tensor, ba: Tensor, windows: Tensor, metadata: StateMetadata, row_chunks: Tensor, places: Tensor
    ) -> tuple[Tensor, ...]:
        """The queries, keys, values, logs of the decays and strengths, by place. It writes the targets' windows."""
        shape, (rows, width) = self._shape, qkvz.shape
        queries, keys = (qkvz.new_empty(rows, shape.key_heads, shape.key_size) for _ in range(2))
        gates = [qkvz.new_empty(rows, shape.value_heads, dtype=torch.float32) for _ in range(2)]
        outputs = queries, keys, qkvz.new_empty(rows, shape.value_heads, shape.value_size), *gates
        self._launcher(
            self._convolve,
            lambda tiling: (cdiv(rows, tiling["ROWS"]), 2 * shape.key_heads + shape.value_heads),
            outputs,
            *(qkvz, ba.contiguous(), *self._weights[:3], windows, *metadata, row_chunks, places, rows),
            *(*shape, padded(max(shape.key_size, shape.value_size))),
        )
        kernels.store_windows[len(metadata.sources), cdiv(shape.channels, _NUMBERS_PER_PROGRAM)](
            windows, qkvz, *metadata, shape.channels, width, shape.taps - 1, _NUMBERS_PER_PROGRAM
        )
        return outputs

    def _run_chunked(
        self, inputs: tuple[Tensor, ...], states: Tensor, metadata: StateMetadata, runs: Tensor, bounds: Tensor
    ) -> Tensor:
        """Returns the results by place, of which only those before the last of the `bounds` mean anything."""
        assert self._chunked
        before = states.new_empty(len(bounds) - 1, *states.shape[1:])
        size = states.shape[1:].numel()
        copy = kernels.copy_states[cdiv(size, _NUMBERS_PER_PROGRAM), len(before)]
        copy(before, states, *metadata, runs, False, size, _NUMBERS_PER_PROGRAM)
        results, after = self._chunked(
            *(each[None] for each in inputs),
            scale=self._scale,
            initial_state=before,
            output_final_state=True,
            state_v_first=True,
            cu_seqlens=bounds,
            use_graph=True,
        )
        copy(after, states, *metadata, runs, True, size, _NUMBERS_PER_PROGRAM)
        return results
