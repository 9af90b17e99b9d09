"""Runs a batcher's batches on an encoder. Like `Engine`, it needs no Ray and no sockets."""

import logging
import time
from collections.abc import Callable

import numpy as np
from msgspec import structs

from ...protocol.generation import AttemptId, Delta, PoolingInput, PoolingRequest, WorkerRequest
from ...protocol.model import ModelCard
from ...protocol.routing import Occupancy
from ..engine.failure import describe, fail, fail_not_finite
from ..engine.grammar import GrammarMatcher
from ..engine.perf_stats import PerfStats
from ..engine.report import OnStart, Report
from ..engine.step import Limits
from .batcher import BatchEntry, Batcher

log = logging.getLogger(__name__)


class PoolingEngine:
    """The engine of an embedder or a reranker. It has no KV."""

    def __init__(
        self, card: ModelCard, limits: Limits, encoder: Callable[[list[PoolingInput]], list[bytes]], skips_padding: bool
    ) -> None:
        self.card = card
        # An input is never split, so one that is longer than a step makes a step of its own.
        self.limits = structs.replace(limits, step_tokens=max(limits.step_tokens, limits.model_len))
        self.stats = PerfStats()
        self._batcher = Batcher(limits.sequences, limits.step_tokens, skips_padding)
        self._encoder = encoder

    def validate(self, request: WorkerRequest) -> str | None:
        if not isinstance(request, PoolingRequest):
            return "This model does not generate."
        if not request.pooling_inputs:
            return "There is nothing to encode."
        for tokens in (each.tokens for each in request.pooling_inputs):
            if not 0 < len(tokens) <= self.card.max_model_len:
                return f"An input has {len(tokens)} tokens, and the model takes from 1 to {self.card.max_model_len}."
            if problem := self.card.unknown_token([min(tokens), max(tokens)]):
                return problem
        return None

    def add(self, request: WorkerRequest, grammar: GrammarMatcher | None = None) -> None:
        assert isinstance(request, PoolingRequest)
        self._batcher.add(request)

    def cancel(self, attempt: AttemptId) -> None:
        self._batcher.cancel(attempt)

    def step(self, on_start: OnStart | None = None) -> list[Delta] | None:
        queued = self._batcher.queued_tokens()
        tenants = self._batcher.tenant_loads(queued)
        if not (batch := self._batcher.plan()):
            return None
        if on_start:
            running = len({entry.attempt for entry in batch})
            occupancy = Occupancy(running, len(queued) - running, sum(queued.values()))
            on_start(Report([], [], list(queued), occupancy, tenants=tenants))
        return self._run(batch)

    def _run(self, batch: list[BatchEntry]) -> list[Delta]:
        inputs, started_s = [entry.pooling_input for entry in batch], time.perf_counter()
        try:
            outputs = self._encoder(inputs)
        except Exception as error:  # each model type has its own ways to fail
            return self._recover(batch, error)
        self.stats.prefill_tokens_per_s.add(sum(len(each.tokens) for each in inputs), time.perf_counter() - started_s)
        requests = {entry.attempt: self._batcher.request(entry.attempt) for entry in batch}
        return [
            delta if _is_finite(delta.outputs or b"") else fail_not_finite(requests[delta.attempt])
            for delta in self._batcher.commit(batch, outputs)
        ]

    def _recover(self, batch: list[BatchEntry], error: Exception) -> list[Delta]:
        """After a batch has raised an exception, runs each of its requests alone, and ends those that raise again."""
        # If even this raises, no request is to blame, and the worker had better fail so that they run elsewhere.
        self._encoder([PoolingInput([0])])
        attempts = dict.fromkeys(entry.attempt for entry in batch)
        if len(attempts) > 1:
            log.warning("A batch has failed, so each of its requests will be tried alone: %s", describe(error))
            shares = ([entry for entry in batch if entry.attempt == attempt] for attempt in attempts)
            return [delta for share in shares for delta in self._run(share)]
        request = self._batcher.request(batch[0].attempt)
        self._batcher.cancel(request.attempt)
        return [fail(request, error)]

    def report(self, deltas: list[Delta], arrived: list[AttemptId]) -> Report:
        queued = self._batcher.queued_tokens()
        occupancy = Occupancy(waiting=len(queued), queued_tokens=sum(queued.values()))
        return Report(deltas, arrived, list(queued), occupancy, tenants=self._batcher.tenant_loads(queued))


def _is_finite(outputs: bytes) -> bool:
    return bool(np.isfinite(np.frombuffer(outputs, "<f4")).all())
