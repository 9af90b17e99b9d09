"""Runs a step's chunks through a native model as one batch, by replaying the graph for its number of tokens."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..engine.image_runs import RunKey
from ..engine.step import Limits, SchedulerOutput
from ..kv_cache.allocation import BlockIds
from ..models.batch import ForwardBatch
from ..models.decoder import Decoder
from ..ops import AttentionPlanner
from ..ops.arrays import Ints
from ..ops.gated_delta import StatePlanner
from ..ops.lora import LoraBatch
from .adapter_pool import AdapterPool
from .graphs import Graphs, sizes_up_to
from .image_inputs import ImageInputs
from .input_batch import ChunkArrays, InputBatch
from .kv_cache import KVCache
from .lora_inputs import LoraInputs
from .state_inputs import StateInputs


class NativeBackend:
    """The `ModelBackend` of a native model: one rank's weights, KV cache, input arrays and graphs."""

    def __init__(
        self,
        model: Decoder,
        limits: Limits,
        encodings: Mapping[RunKey, Tensor] = {},
        adapters: AdapterPool | None = None,
    ) -> None:
        """`encodings` are the image encoder's, on the rank that has it."""
        self._model = model
        self.ops = ops = model.ops
        self.vocab_size = model.config.vocab_size
        self.lookahead = ops.lookahead
        # Each group has a spare block, for the rows that pad a batch.
        self._kv_cache = KVCache(model, [blocks + 1 for blocks in limits.group_blocks], limits.state_slots)
        self.block_bytes = self._kv_cache.block_bytes
        self._cos_sin_caches = model.cos_sin_caches(limits.model_len)

        most_tokens = min(limits.step_tokens, limits.sequences * limits.model_len)
        sizes = sizes_up_to(ops.graph_sizes, most_tokens)
        max_rows = max([most_tokens, *sizes])
        planners = [cast(AttentionPlanner, model.mixers[group.layers[0]].kernels) for group in self._kv_cache.groups]
        self._inputs = InputBatch(ops, limits, planners, max_rows)
        self._state_inputs = None
        if states := self._kv_cache.states:
            planner = cast(StatePlanner, model.mixers[min(states)].kernels)
            self._state_inputs = StateInputs(ops, states, planner, limits.sequences, max_rows)
        self._images = ImageInputs(model, encodings, limits.sequences, max_rows) if model.config.images else None
        self.latest_tokens = self._inputs.latest_tokens
        # One tensor takes every graph's result, so that none keeps its own, and a graph can sample from it.
        self.hidden = torch.zeros(max_rows, model.config.hidden_size, dtype=ops.dtype, device=ops.device)
        self.sampling_graph_sizes = ops.graph_sizes
        self._lora = LoraInputs(ops, adapters, limits.sequences, max_rows) if adapters else None
        self._graphs = Graphs(ops, self._forward, sizes)
        if self._lora:  # a step with no adapter replays the graphs above, and so pays for no launch of their kernels
            self._adapted_graphs = Graphs(ops, self._adapted_forward, sizes)
            self._adapted_forward(1)  # compiles those kernels, where capturing has not

    def forward(self, step: SchedulerOutput, batch: ChunkArrays) -> Ints:
        row_ends: Ints = batch.counts.cumsum(dtype=np.int32)
        size = self._graphs.padded(int(row_ends[-1]))
        self._inputs.add_blocks(step.new_blocks)
        self._inputs.fill(batch, size, self._images.fill(step, batch) if self._images else None)
        if self._state_inputs:
            self._state_inputs.fill(step.states, batch.counts, size)
        if self._lora:
            self._lora.add_requests(step.new_requests)
            self._lora.tokens.fill(batch.req_indices.repeat(batch.counts), size)
        (self._adapted_graphs if self._lora and self._lora.tokens.has_adapters else self._graphs)(size)
        return row_ends

    def plan_logits(self, req_indices: Ints, size: int) -> None:
        if self._lora:
            self._lora.logits.fill(req_indices, size)

    def logits(self, rows: Tensor) -> Tensor:
        return self._model.logits(rows, self._lora.logits.read(rows.shape[0]) if self._lora else None)

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        self._kv_cache.read_blocks(block_ids, out)

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        self._kv_cache.write_blocks(block_ids, contents)

    def _adapted_forward(self, size: int) -> Tensor:
        assert self._lora
        return self._forward(size, self._lora.tokens.read(size))

    def _forward(self, size: int, lora: LoraBatch | None = None) -> Tensor:
        """Runs the model on the first `size` rows of the inputs. This is the function that a graph captures."""
        tokens, by_group = self._inputs.read(size)
        by_layer = [by_group[group] for group in self._kv_cache.layer_groups]
        states = self._state_inputs.read(size) if self._state_inputs else None
        batch = ForwardBatch(tokens, self._cos_sin_caches, by_layer, self._kv_cache.layers, states, lora)
        return self.hidden[:size].copy_(self._model(self._images.add_to(batch) if self._images else batch))
