"""A worker in virtual time: the real scheduler, block pool and measured pace, with a timing model for a runner."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct

from ...protocol.generation import AttemptId, Delta, Generate
from ...protocol.model import ModelCard
from ...protocol.routing import CacheEvents, Hello, Load, Role, WorkerId, WorkerInfo
from ...router.core import Router
from ...worker.engine.perf_stats import PerfStats
from ...worker.engine.scheduler import KVLoadRequest, Scheduler
from ...worker.engine.step import ModelRunnerOutput, ReqIndex, SchedulerOutput
from ...worker.kv_cache.block_pool import BlockPool
from .clock import Clock
from .settings import Setup

MODEL = "replay"


class Site(Struct, frozen=True):
    """What the workers of one replay share. Messages between them take no time, and none is lost."""

    clock: Clock
    router: Router
    workers: Mapping[WorkerId, "VirtualWorker"]  # a worker's id is also its address
    setup: Setup
    block_size: int
    on_deltas: Callable[[list[Delta]], None]

    @property
    def card(self) -> ModelCard:
        return ModelCard(MODEL, self.block_size, vocab_size=2**32, max_model_len=self.setup.timing.kv_tokens)


class VirtualWorker:
    """Like a real one, it takes in requests, lends blocks and reports to the router only between steps."""

    def __init__(self, worker: WorkerId, role: Role, site: Site) -> None:
        self._id = worker
        self._site = site
        self._timing = timing = site.setup.timing
        self._pool = BlockPool(timing.kv_tokens // site.block_size, site.block_size)
        self._scheduler = Scheduler(self._pool, site.card, site.setup.max_sequences, site.setup.max_step_tokens)
        self._busy = False
        self._step_ends_s = self._link_free_s = 0.0
        self._token_of: dict[ReqIndex, list[int]] = {}
        self._arrived: list[AttemptId] = []
        self._prefilling: list[AttemptId] = []
        self._event_number = self._reported_in_use = 0
        self._pace = PerfStats()
        self._pace.prefill_tokens_per_s.add(timing.prefill_tokens_per_s, 1)  # in place of a warm-up
        self._pace.decode_step_s.add(timing.step_base_s)
        info = WorkerInfo(worker, MODEL, worker, "virtual", 0, role, "ready", site.card, worker, simulated=True)
        site.router.greet(Hello(info, self._scheduler.occupancy(), [], self._event_number), site.clock.now_s)
        self._report()

    def submit(self, request: Generate) -> None:
        """Every token that the request generates will be its seed."""
        self._scheduler.add(request)
        self._arrived.append(request.attempt)
        self._wake()

    def _wake(self) -> None:
        if not self._busy:
            self._busy = True
            self._site.clock.call_at(self._site.clock.now_s, self._begin_step)

    def _begin_step(self) -> None:
        step = self._scheduler.plan()
        for want in self._scheduler.take_wants():
            self._site.workers[want.address]._lend(want, self)
        self._busy = step is not None
        if step is None:
            self._report()
        else:
            step_s = self._timing.step_s(step)
            self._step_ends_s = self._site.clock.now_s + step_s
            self._site.clock.call_at(self._step_ends_s, partial(self._end_step, step, step_s))

    def _end_step(self, step: SchedulerOutput, step_s: float) -> None:
        self._pace.record(step, step_s)
        self._token_of |= {join.slot: [join.request.sampling.seed] for join in step.joins}
        deltas = self._scheduler.commit(ModelRunnerOutput(self._token_of))
        # A real worker reports when its queues change, and at each heartbeat, for which a new block stands in here.
        has_news = self._arrived or self._prefilling or self._pool.in_use != self._reported_in_use
        if has_news or any(delta.finish for delta in deltas):
            self._report()
        self._site.on_deltas(deltas)
        self._begin_step()

    def _lend(self, want: KVLoadRequest, borrower: "VirtualWorker") -> None:
        """Fetches from one worker take turns on its link."""
        clock, blocks = self._site.clock, len(self._pool.match(want.hashes))
        begins_s = max(clock.now_s, self._step_ends_s, self._link_free_s)
        self._link_free_s = begins_s + self._timing.fetch_s(blocks * self._site.block_size)
        clock.call_at(self._link_free_s, partial(borrower._end_fetch, want, blocks, self._link_free_s - clock.now_s))

    def _end_fetch(self, want: KVLoadRequest, blocks: int, took_s: float) -> None:
        if blocks:
            self._pace.fetch_tokens_per_s.add(blocks * self._site.block_size, took_s)
            self._scheduler.receive(want.attempt, want.hashes[:blocks])
        self._scheduler.end_fetch(want.attempt)
        self._wake()

    def _report(self) -> None:
        router, now_s = self._site.router, self._site.clock.now_s
        stored, removed = self._pool.take_changes()
        if stored or removed:
            self._event_number += 1
            router.update(CacheEvents(self._id, self._event_number, stored, removed), now_s)
        arrived, self._arrived = self._arrived, []
        occupancy, self._prefilling = self._scheduler.occupancy(), list(self._scheduler.prefilling())
        self._reported_in_use = occupancy.blocks_in_use
        router.update(
            Load(self._id, occupancy, self._event_number, arrived, self._prefilling, self._pace.rates()), now_s
        )
