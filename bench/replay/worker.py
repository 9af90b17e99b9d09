"""A worker in virtual time: the real scheduler, KV cache manager and measured rates, on a timing model."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct, structs

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId, Delta, Generate
from ...protocol.model import ModelCard
from ...protocol.prompt import block_hashes
from ...protocol.routing import CacheEvents, Hello, Load, Role, Tier, WorkerId, WorkerInfo
from ...router.core import Router
from ...worker.engine.perf_stats import PerfStats
from ...worker.engine.scheduler import KVLoadRequest, Scheduler
from ...worker.engine.step import Limits, ModelRunnerOutput, SchedulerOutput
from ...worker.kv_cache.manager import ReqIndex
from .clock import Clock
from .host_tier import VirtualHostTier
from .settings import Setup

MODEL = "replay"


class ReplayContext(Struct, frozen=True):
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
    """Like a real worker, it takes in requests, serves blocks and reports to the router only between steps."""

    def __init__(self, worker: WorkerId, role: Role, replay: ReplayContext) -> None:
        self._id = worker
        self._replay = replay
        self._timing = timing = replay.setup.timing
        blocks, setup = timing.kv_tokens // replay.block_size, replay.setup
        self._scheduler = Scheduler(
            replay.card, Limits(blocks, timing.kv_tokens, setup.max_sequences, setup.max_step_tokens)
        )
        self._kv_cache = self._scheduler.kv_cache
        self._host = VirtualHostTier(setup.host_tokens // replay.block_size)
        self._host_tokens_per_s = setup.host_bytes_per_s / timing.kv_bytes_per_token
        self._busy = False
        self._step_ends_s = self._link_free_s = self._host_free_s = 0.0
        self._token_of: dict[ReqIndex, list[int]] = {}
        self._arrived: list[AttemptId] = []
        self._prefilling: list[AttemptId] = []
        self._event_number = self._reported_in_use = 0
        self._stats = PerfStats()
        self._stats.prefill_tokens_per_s.add(timing.prefill_tokens_per_s, 1)  # in place of a warm-up
        self._stats.decode_step_s.add(timing.step_base_s)
        info = WorkerInfo(worker, MODEL, worker, "virtual", 0, role, "ready", replay.card, worker, simulated=True)
        replay.router.register(Hello(info, self._scheduler.occupancy(), [], self._event_number), replay.clock.now_s)
        self._report()

    def submit(self, request: Generate) -> None:
        """Queues a request. Each token that it generates is simply its seed, since no model runs."""
        if self._replay.setup.host_tokens:
            hashes = block_hashes(request.prompt, self._replay.card, request.generated)
            self._host.touch(hashes)
            if request.fetch_from is None and self._host.match(hashes[self._kv_cache.longest_hit(hashes) :]):
                request = structs.replace(request, fetch_from=self._id)
        self._scheduler.add(request)
        self._arrived.append(request.attempt)
        self._wake()

    def _wake(self) -> None:
        if not self._busy:
            self._busy = True
            self._replay.clock.call_at(self._replay.clock.now_s, self._begin_step)

    def _begin_step(self) -> None:
        step = self._scheduler.schedule()
        for load in self._scheduler.take_loads():
            self._start_load(load)
        self._busy = step is not None
        if step is None:
            self._report()
        else:
            step_s = self._timing.step_s(step)
            self._step_ends_s = self._replay.clock.now_s + step_s
            self._replay.clock.call_at(self._step_ends_s, partial(self._end_step, step, step_s))

    def _end_step(self, step: SchedulerOutput, step_s: float) -> None:
        self._stats.record(step, step_s)
        self._token_of |= {new.req_index: [new.request.sampling.seed] for new in step.new_requests}
        deltas = self._scheduler.update_from_output(ModelRunnerOutput(self._token_of))
        # A real worker reports when its queues change, and at each heartbeat, for which a new block stands in here.
        has_news = self._arrived or self._prefilling or self._kv_cache.num_used_blocks != self._reported_in_use
        if has_news or any(delta.finish for delta in deltas):
            self._report()
        self._replay.on_deltas(deltas)
        self._begin_step()

    def _start_load(self, load: KVLoadRequest) -> None:
        """Loads what the host tier has, one load at a time, and then fetches the rest from the peer, if any."""
        clock, blocks = self._replay.clock, self._host.match(load.hashes)
        if blocks:
            took_s = blocks * self._replay.block_size / self._host_tokens_per_s
            self._host_free_s = max(clock.now_s, self._host_free_s) + took_s
            clock.call_at(self._host_free_s, partial(self._end_host_load, load, blocks))
        else:
            self._end_host_load(load, blocks)

    def _end_host_load(self, load: KVLoadRequest, blocks: int) -> None:
        if blocks:
            self._scheduler.receive(load.attempt, load.hashes[:blocks])
        if load.address is None or load.address == self._id or blocks == len(load.hashes):
            self._replay.clock.call_at(self._replay.clock.now_s, partial(self._end_fetch, load, 0, 0))
        else:
            self._replay.workers[load.address]._serve_fetch(structs.replace(load, hashes=load.hashes[blocks:]), self)

    def _serve_fetch(self, load: KVLoadRequest, peer: "VirtualWorker") -> None:
        """Answers a peer's fetch once the current step has written its blocks. Fetches take turns on the link."""
        clock, blocks = self._replay.clock, self._kv_cache.longest_hit(load.hashes)
        begins_s = max(clock.now_s, self._step_ends_s, self._link_free_s)
        self._link_free_s = begins_s + self._timing.fetch_s(blocks * self._replay.block_size)
        clock.call_at(self._link_free_s, partial(peer._end_fetch, load, blocks, self._link_free_s - clock.now_s))

    def _end_fetch(self, load: KVLoadRequest, blocks: int, took_s: float) -> None:
        if blocks:
            self._stats.fetch_tokens_per_s.add(blocks * self._replay.block_size, took_s)
            self._scheduler.receive(load.attempt, load.hashes[:blocks])
        self._scheduler.end_fetch(load.attempt)
        self._wake()

    def _report(self) -> None:
        router, now_s = self._replay.router, self._replay.clock.now_s
        stored, removed = self._kv_cache.take_changes()
        self._announce(None, stored, removed)
        if stored and self._replay.setup.host_tokens:
            self._announce("host", *self._host.save(stored))
        arrived, self._arrived = self._arrived, []
        occupancy, self._prefilling = self._scheduler.occupancy(), list(self._scheduler.prefilling())
        self._reported_in_use = occupancy.blocks_in_use
        rates = structs.replace(self._stats.rates(), tier_tokens_per_s={"host": self._host_tokens_per_s})
        router.update(Load(self._id, occupancy, self._event_number, arrived, self._prefilling, rates), now_s)

    def _announce(self, tier: Tier | None, stored: list[BlockHash], removed: list[BlockHash]) -> None:
        if stored or removed:
            self._event_number += 1
            events = CacheEvents(self._id, self._event_number, stored, removed, tier)
            self._replay.router.update(events, self._replay.clock.now_s)
