"""Runs a scheduler's steps on a runner. It needs no Ray and no sockets, so tests and benchmarks call it directly."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent import futures

from msgspec import structs

from ...protocol.generation import AttemptId, Delta, Generate, Sampling, Stopping, WorkerRequest
from ...protocol.model import ModelCard
from ...protocol.prompt import Prompt
from ..kv_cache.wire_sizes import WireSizes
from .adapter_loader import AdapterLoader, LoadAdapter
from .block_copier import BlockCopier
from .failure import describe, fail
from .grammar import GrammarMatcher
from .image_runs import BadImage, ImageEncoder, misplaced_images
from .images import ImagePlanner
from .perf_stats import PerfStats
from .report import OnStart, Report
from .scheduler import Scheduler
from .step import Chunk, Limits, ModelRunnerOutput, NewRequestData, Runner, RunnerLost, SchedulerOutput

log = logging.getLogger(__name__)

_PIXELS_POLL_S = 0.01  # with nothing else to do, a step waits this long for an image, and then lets requests in


class Engine:
    """Generates tokens for a worker. It launches up to `Runner.lookahead` steps before it waits for the oldest.

    One thread steps it. Others copy KV through `copier`, so the scheduler is used under a lock, which is not held
    while a step runs.
    """

    def __init__(
        self,
        card: ModelCard,
        limits: Limits,
        runner: Runner,
        block_bytes: int,
        load_adapter: LoadAdapter | None = None,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """`block_bytes` is the size on the wire of one block of every cache group together, not counting a state.

        `load_adapter` is needed if the card has `lora`.
        """
        self.card = card = structs.replace(
            card,
            windows=limits.windows,
            has_state=limits.state_slots > 0,
            wire_bytes=limits.wire_bytes if len(limits.wire_bytes) > 1 else (),
            takes_images=image_encoder is not None,
        )
        self.limits = limits
        self.block_bytes = block_bytes
        self.wire_sizes = WireSizes(*limits.wire_bytes or [block_bytes])
        self.stats = PerfStats()
        self.scheduler = Scheduler(card, limits, image_encoder)
        self.lock = threading.Lock()
        self.copier = BlockCopier(self.scheduler, self.lock, runner, self.wire_sizes)
        self.adapter_loader = AdapterLoader(load_adapter) if load_adapter else None
        self._runner, self._image_encoder = runner, image_encoder
        # Each step comes with the token budget that it spent on encoding images, and the function that waits for it.
        self._in_flight: deque[tuple[SchedulerOutput, int, Callable[[], ModelRunnerOutput]]] = deque()
        self._started_s = 0.0  # when the runner got to the oldest step in flight
        self._scheduled_s = 0.0  # when the newest was scheduled

    def validate(self, request: WorkerRequest) -> str | None:
        """Returns why a request cannot be run, or None if it can."""
        if not isinstance(request, Generate):
            return "This model only generates."
        tokens, stopping, card = request.prompt.tokens + request.generated, request.stopping, self.card
        if not request.prompt.tokens:
            return "The prompt is empty."
        if request.prompt.adapter is not None and not card.lora:
            return "This worker runs no adapters. Start it with --enable-lora."
        if (length := len(request.prompt.tokens) + stopping.max_tokens) > card.max_model_len:
            return f"The prompt and max_tokens come to {length} tokens, and the context holds {card.max_model_len}."
        if len(request.generated) >= max(stopping.max_tokens, 1):
            return f"{len(request.generated)} tokens are generated already, and max_tokens is {stopping.max_tokens}."
        unknown = card.unknown_token([min(tokens), max(tokens), *request.sampling.logit_bias])
        return unknown or misplaced_images(request.prompt, self._image_encoder)

    def add(self, request: WorkerRequest, grammar: GrammarMatcher | None = None) -> None:
        assert isinstance(request, Generate)
        with self.lock:
            self.scheduler.add(request, grammar)

    def cancel(self, attempt: AttemptId) -> None:
        with self.lock:
            self.scheduler.cancel(attempt)

    def step(self, recovers: bool = True, on_start: OnStart | None = None) -> list[Delta] | None:
        """Launches the next step, and returns the deltas of the oldest. Returns None if there is nothing to do for now.

        With `recovers`, a step that raises ends only the request that caused it.
        """
        self._scheduled_s = time.monotonic()
        if not self._in_flight:
            self._started_s = self._scheduled_s
        with self.lock:
            for lease in self.scheduler.kv_cache.expired_leases(self._scheduled_s):
                self.scheduler.transfers.unpin(lease)
            deltas = self._end_adapter_loads()
            step = self.scheduler.schedule(self.stats.paced_tokens() if self.limits.paced else None)
            if self.adapter_loader:
                self.adapter_loader.start(self.scheduler.adapters.take_loads())
        images = self.scheduler.images
        if not step and not self._in_flight:
            if not images or not (images.work or images.awaited):
                return deltas or None
            if not images.work:
                futures.wait(images.awaited, _PIXELS_POLL_S, futures.FIRST_COMPLETED)
            return deltas + self._encode(images)
        if on_start and step and step.new_requests and not self._runner.lookahead:  # a lookahead returns at once
            with self.lock:
                report = self._load_report(self.scheduler.prefilling_at_step_start())
            on_start(report)
        if images:
            deltas += self._encode(images)
        try:
            if step:
                self._runner.forward(step)
                while (bitmasks := self.scheduler.grammar_bitmasks()) is None:  # the device is busy meanwhile
                    deltas += self._finish_oldest()
                self._in_flight.append((step, images.work_tokens if images else 0, self._runner.sample(bitmasks)))
            if not step or len(self._in_flight) > self._runner.lookahead:
                deltas += self._finish_oldest()
        except Exception as error:
            if not recovers or isinstance(error, RunnerLost):
                raise
            deltas += self._recover(error)
        return deltas

    def run(self, requests: Iterable[Generate]) -> dict[AttemptId, list[Delta]]:
        """Adds the requests, and steps until there is nothing left to do. A failed step raises."""
        for request in requests:
            self.add(request)
        streams: dict[AttemptId, list[Delta]] = {}
        loader = self.adapter_loader
        while (deltas := self.step(recovers=False)) is not None or (loader and loader.wait()):
            for delta in deltas or ():
                streams.setdefault(delta.attempt, []).append(delta)
        return streams

    def report(self, deltas: list[Delta], arrived: list[AttemptId]) -> Report:
        with self.lock:
            report = self._load_report(self.scheduler.prefilling())
            (stored, removed), saves = self.scheduler.kv_cache.take_changes(), self.scheduler.transfers.take_saves()
        begun_s = dict.fromkeys(self.scheduler.begun, self._scheduled_s)
        return structs.replace(
            report, deltas=deltas, arrived=arrived, stored=stored, removed=removed, begun_s=begun_s, saves=saves
        )

    def _load_report(self, prefilling: dict[AttemptId, int]) -> Report:
        """A report of the worker's load alone, and of the loads of KV that can start. The caller holds the lock."""
        occupancy, tenants = self.scheduler.occupancy(prefilling), self.scheduler.tenant_loads(prefilling)
        return Report([], [], list(prefilling), occupancy, self.scheduler.transfers.take_loads(), tenants=tenants)

    def _end_adapter_loads(self) -> list[Delta]:
        """Returns the last deltas of the sequences whose adapter has failed to load. The caller holds the lock."""
        ended = self.adapter_loader.take_ended() if self.adapter_loader else ()
        return [delta for each in ended for delta in self.scheduler.end_adapter_load(*each)]

    def _encode(self, images: ImagePlanner) -> list[Delta]:
        """Does a step's work on images, and returns the last deltas of the requests whose images have failed.

        The step's own chunks use only images that were encoded earlier, so they run even if this work fails.
        """
        failures = []
        for work in images.work:
            try:
                images.encoder.encode(work)
            except Exception as error:
                with self.lock:
                    images.forget(work.key)
                    for sequence, image in images.needing(work.key):
                        request, number = sequence.request, sequence.request.prompt.images.index(image) + 1
                        fault = f"Image {number} of the prompt {error}." if isinstance(error, BadImage) else None
                        failures.append(structs.replace(fail(request, error, sequence.num_output_tokens), fault=fault))
                        self.scheduler.cancel(request.attempt)
        return failures

    def _finish_oldest(self) -> list[Delta]:
        """Waits for the oldest step in flight, and returns its deltas."""
        step, encoding_tokens, wait = self._in_flight.popleft()
        output = wait()
        started_s, self._started_s = self._started_s, time.monotonic()
        self.stats.record(step, self._started_s - started_s, encoding_tokens)
        with self.lock:
            return self.scheduler.update_from_output(output)

    def _recover(self, error: Exception) -> list[Delta]:
        self._in_flight.clear()
        with self.lock:  # until the check has waited for the device, a failed step may still be writing
            culprit = self.scheduler.rollback()
            self._check_runner()
        if culprit is None:
            log.warning("A step has failed, so each of its sequences will be tried alone: %s", describe(error))
            return []
        self.cancel(culprit.request.attempt)
        return [fail(culprit.request, error, culprit.num_output_tokens)]

    def _check_runner(self) -> None:
        """Raises if even a step of one token fails. Then the runner is at fault, and the requests should move on."""
        kv_cache = self.scheduler.kv_cache
        if not kv_cache.allocate(0, [], num_tokens=1):  # no sequence is running, so copies have pinned every block
            return
        new, chunks = NewRequestData(0, Generate(0, Prompt([0]), Sampling(), Stopping(1))), [Chunk(0, 0, 1, [0], 1)]
        new_blocks = kv_cache.begin_step(chunks)
        self._runner.forward(SchedulerOutput([new], chunks, new_blocks, states=kv_cache.newest_state_slots))
        self._runner.sample({})()
        kv_cache.end_step()
        kv_cache.free(0)
