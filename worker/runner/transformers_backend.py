"""Runs a step's chunks through transformers' own module, one after another, each over its sequence's own cache."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..engine.step import Chunk, SchedulerOutput
from ..kv_cache.manager import BlockIds, ReqIndex
from ..models.transformers_module import Module
from ..ops import Ops

Cache: TypeAlias = dict[str, Any]
"""What a module returned of its state, under the name by which it takes it back. Empty at first."""

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # it varies with the model and the version


class TransformersBackend:
    """A recurrent layer's state cannot be cut into blocks, so here blocks only count tokens, and are never shared."""

    lookahead = 0
    latest_tokens = torch.empty(0)  # with no lookahead, every chunk brings its own tokens
    block_bytes = 0

    def __init__(self, module: Module, ops: Ops, vocab_size: int, takes_runs: bool) -> None:
        self.ops = ops
        self.vocab_size = vocab_size
        self._module = module
        self._takes_runs = takes_runs  # see `Habits`
        self._caches: dict[ReqIndex, Cache] = {}

    def update_states(self, step: SchedulerOutput) -> None:
        for req_index in step.freed:
            self._caches.pop(req_index, None)
        self._caches |= {new.req_index: {} for new in step.new_requests}

    def rows(self, chunk: Chunk) -> int:
        return chunk.end - chunk.start if chunk.prompt_logprob_ids else 1

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """The rows are logits already, since many models scale or cap theirs in their own way."""
        return torch.cat([self._run(chunk) for chunk in chunks])

    def logits(self, rows: Tensor) -> Tensor:
        return rows[:, : self.vocab_size].float().contiguous()

    def read_blocks(self, block_ids: BlockIds) -> Callable[[], memoryview]:
        raise NotImplementedError("The pool has matched a block that it cannot share.")

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        raise NotImplementedError("The pool has taken a block that it cannot share.")

    def _run(self, chunk: Chunk) -> Tensor:
        cache, tokens = self._caches[chunk.req_index], self.ops.upload(np.array(chunk.tokens))
        logits, self._caches[chunk.req_index] = advance(self._module, cache, tokens, self.rows(chunk), self._takes_runs)
        return logits


def advance(module: Module, cache: Cache, tokens: Tensor, rows: int, takes_runs: bool = True) -> tuple[Tensor, Cache]:
    """The logits of the last `rows` tokens, and the cache after them all. The one passed in is spent."""
    logits = []
    for run in torch.split(tokens[None], len(tokens) if takes_runs or not cache else 1, dim=1):
        output = module(input_ids=run, use_cache=True, logits_to_keep=rows, return_dict=True, **cache)
        cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        logits.append(output.logits[0, -rows:])
    return torch.cat(logits[-rows:]), cache
