"""Runs a step's chunks through transformers' own module, one after another, each over its sequence's own cache."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..engine.step import Chunk, SchedulerOutput
from ..kv_cache.allocation import BlockIds, ReqIndex
from ..models.transformers_module import Module
from ..ops import Ops
from ..ops.arrays import Ints
from .input_batch import ChunkArrays

Cache: TypeAlias = dict[str, Any]
"""One sequence's state, as the keyword argument by which the module takes it. It is empty before the first call."""

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # varies with the model and the version


class TransformersBackend:
    """The `ModelBackend` for any model that transformers can run.

    A recurrent layer's state cannot be cut into blocks, so here blocks only count tokens, and are never shared.
    """

    lookahead = 0
    latest_tokens = torch.empty(0)  # with no lookahead, every chunk brings its own tokens
    hidden = torch.empty(0)  # it holds logits, since many models scale or cap theirs in their own way
    sampling_graph_sizes: tuple[int, ...] = ()
    block_bytes = 0

    def __init__(self, module: Module, ops: Ops, vocab_size: int, takes_chunks: bool) -> None:
        self.ops = ops
        self.vocab_size = vocab_size
        self._module = module
        self._takes_chunks = takes_chunks  # see `ProbeResult`
        self._caches: dict[ReqIndex, Cache] = {}

    def forward(self, step: SchedulerOutput, batch: ChunkArrays) -> Ints:
        for req_index in step.freed:
            self._caches.pop(req_index, None)
        self._caches |= {new.req_index: {} for new in step.new_requests}
        parts = [self._run(chunk) for chunk in step.chunks]
        self.hidden = torch.cat(parts)
        return np.cumsum([len(part) for part in parts], dtype=np.int32)

    def plan_logits(self, req_indices: Ints, size: int) -> None:
        """It runs no adapters."""

    def logits(self, rows: Tensor) -> Tensor:
        return rows[:, : self.vocab_size].contiguous()

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        raise NotImplementedError("The transformers backend has no blocks to read.")

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        raise NotImplementedError("The transformers backend has no blocks to write.")

    def _run(self, chunk: Chunk) -> Tensor:
        cache, tokens = self._caches[chunk.req_index], self.ops.upload(np.array(chunk.tokens))
        rows = len(tokens) if chunk.prompt_logprob_ids else 1
        logits, self._caches[chunk.req_index] = advance(self._module, cache, tokens, rows, self._takes_chunks)
        return logits


def advance(module: Module, cache: Cache, tokens: Tensor, rows: int, takes_chunks: bool = True) -> tuple[Tensor, Cache]:
    """Feeds tokens to a module. Returns the logits of the last `rows` of them, and the cache after them all.

    The cache that is passed in must not be used again. Unless the module `takes_chunks`, only its first call gets more
    than one token. For such a module, as Mamba's is, a larger `--max-num-batched-tokens` speeds up long prompts.
    """
    logits = []
    for piece in torch.split(tokens[None], len(tokens) if takes_chunks or not cache else 1, dim=1):
        output = module(input_ids=piece, use_cache=True, logits_to_keep=rows, return_dict=True, **cache)
        cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        logits.append(output.logits[0, -rows:])
    return torch.cat(logits[-rows:]), cache
