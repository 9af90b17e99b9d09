"""Runs a scheduler's steps on a runner. It needs no Ray and no sockets, so tests and benchmarks call it directly."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId, Delta, Generate, Sampling, Stopping, WorkerRequest
from ...protocol.model import ModelCard
from ...protocol.prompt import Prompt
from ..kv_cache.block_pool import BlockPool
from .failure import describe, fail
from .grammar import Constraint
from .perf_stats import PerfStats
from .report import Report
from .scheduler import Scheduler
from .step import Chunk, Limits, ModelRunnerOutput, NewRequestData, Runner, RunnerLost, SchedulerOutput

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, card: ModelCard, limits: Limits, runner: Runner, block_bytes: int) -> None:
        self.card = card
        self.limits = limits
        self.block_bytes = block_bytes
        self.pace = PerfStats()
        self.pool = BlockPool(limits.blocks, card.block_size, card.shares_blocks)
        self.scheduler = Scheduler(self.pool, card, limits.sequences, limits.step_tokens, limits.drafts)
        self._runner = runner
        self._in_flight: deque[tuple[SchedulerOutput, Callable[[], ModelRunnerOutput]]] = deque()
        self._started_s = 0.0  # when the runner got to the oldest of those
        self._planned_s = 0.0  # when the newest was planned

    def objection(self, request: WorkerRequest) -> str | None:
        if not isinstance(request, Generate):
            return "This model only generates."
        tokens, stopping, card = request.prompt.tokens + request.generated, request.stopping, self.card
        if not request.prompt.tokens:
            return "The prompt is empty."
        if (length := len(request.prompt.tokens) + stopping.max_tokens) > card.max_model_len:
            return f"The prompt and max_tokens come to {length} tokens, and the context holds {card.max_model_len}."
        if len(request.generated) >= max(stopping.max_tokens, 1):
            return f"{len(request.generated)} tokens are generated already, and max_tokens is {stopping.max_tokens}."
        return card.unknown_token([min(tokens), max(tokens), *request.sampling.logit_bias])

    def add(self, request: WorkerRequest, constraint: Constraint | None = None) -> None:
        assert isinstance(request, Generate)
        self.scheduler.add(request, constraint)

    def cancel(self, attempt: AttemptId) -> None:
        self.scheduler.cancel(attempt)

    def step(self, recovers: bool = True) -> list[Delta] | None:
        """Launches the next step, and then waits for the oldest. None if there is nothing to do for now.

        If it `recovers`, a failed step ends only the request that caused it.
        """
        self._planned_s = time.monotonic()
        if not self._in_flight:
            self._started_s = self._planned_s
        if not (step := self.scheduler.plan()) and not self._in_flight:
            return None
        try:
            if step:
                self._in_flight.append((step, self._runner.launch(step)))
                if len(self._in_flight) <= self._runner.lookahead:
                    return []
            step, wait = self._in_flight.popleft()
            outcome = wait()
        except Exception as error:
            if not recovers or isinstance(error, RunnerLost):
                raise
            return self._recover(error)
        started_s, self._started_s = self._started_s, time.monotonic()
        self.pace.record(step, self._started_s - started_s)
        return self.scheduler.commit(outcome)

    def run(self, requests: Iterable[Generate]) -> dict[AttemptId, list[Delta]]:
        """Adds the requests, and steps until there is nothing left to do. A failed step raises."""
        for request in requests:
            self.scheduler.add(request)
        streams: dict[AttemptId, list[Delta]] = {}
        while (deltas := self.step(recovers=False)) is not None:
            for delta in deltas:
                streams.setdefault(delta.attempt, []).append(delta)
        return streams

    def report(self, deltas: list[Delta], arrived: list[AttemptId]) -> Report:
        prefilling, occupancy = list(self.scheduler.prefilling()), self.scheduler.occupancy()
        wants, begun_s = self.scheduler.take_wants(), dict.fromkeys(self.scheduler.begun, self._planned_s)
        return Report(deltas, arrived, prefilling, occupancy, wants, *self.pool.take_changes(), begun_s)

    def read(self, hashes: list[BlockHash]) -> Callable[[], memoryview]:
        """Starts copying out as many of the leading blocks as are here."""
        blocks = self.pool.match(hashes)
        return self._runner.read_blocks(blocks) if blocks else lambda: memoryview(b"")

    def write(self, attempt: AttemptId, hashes: list[BlockHash], contents: memoryview) -> int:
        """Takes what a peer's `read` gave, if the attempt still wants it, and says how many blocks that was."""
        count, rest = divmod(len(contents), self.block_bytes)
        if rest or not 0 < count <= len(hashes) or not (blocks := self.scheduler.receive(attempt, hashes[:count])):
            return 0
        self._runner.write_blocks(blocks, contents)
        return count

    def end_fetch(self, attempt: AttemptId) -> None:
        self.scheduler.end_fetch(attempt)

    def _recover(self, error: Exception) -> list[Delta]:
        self._in_flight.clear()
        culprit = self.scheduler.retract()
        self._check_runner()
        if culprit is None:
            log.warning("A step has failed, so each of its sequences will be tried alone: %s", describe(error))
            return []
        self.scheduler.cancel(culprit.request.attempt)
        return [fail(culprit.request, error, culprit.generated)]

    def _check_runner(self) -> None:
        """Raises if even the plainest step fails. Then no request is to blame, and they had better run elsewhere."""
        blocks = self.pool.claim(1)
        assert blocks, "No sequence is running, so no block is held."
        join = NewRequestData(0, Generate(0, Prompt([0]), Sampling(), Stopping(1)), blocks)
        self._runner.launch(SchedulerOutput([join], [Chunk(0, 0, 1, [0], blocks, draws=1)]))()
        self.pool.release(blocks)
