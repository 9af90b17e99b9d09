"""A worker in virtual time: the real scheduler, KV cache manager and measured rates, on a timing model."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec import Struct, structs

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId, Delta, Generate
from ...protocol.model import ModelCard
from ...protocol.routing import CacheEvents, Hello, Load, Role, Tier, WorkerId, WorkerInfo
from ...router.core import Router
from ...worker.engine.perf_stats import PerfStats
from ...worker.engine.scheduler import Scheduler
from ...worker.engine.step import Limits, ModelRunnerOutput, SchedulerOutput
from ...worker.engine.transfers import KVLoadRequest
from ...worker.kv_cache.allocation import ReqIndex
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
    """A simulated worker. Like a real one, it takes in requests and reports to the router only between steps."""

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
        self._host_tokens_per_s = timing.copy_bytes_per_s / timing.kv_bytes_per_token
        if setup.host_tokens:
            self._scheduler.transfers.is_in_tier = self._host.__contains__
        self._busy = False
        self._link_free_s = self._bus_free_s = 0.0
        self._token_of: dict[ReqIndex, list[int]] = {}
        self._arrived: list[AttemptId] = []
        self._prefilling: list[AttemptId] = []
        self._event_number = self._reported_in_use = 0
        self._stats = PerfStats()
        self._stats.prefill_tokens_per_s.add(timing.prefill_tokens_per_s, 1)  # in place of a warm-up
        self._stats.decode_step_s.add(timing.step_base_s)
        info = WorkerInfo(worker, MODEL, worker, "virtual", 0, role, "ready", replay.card, worker, simulated=True)
        info = structs.replace(info, max_step_tokens=setup.max_step_tokens)
        replay.router.register(Hello(info, self._scheduler.occupancy(), [], self._event_number), replay.clock.now_s)
        self._report()

    def submit(self, request: Generate) -> None:
        """Queues a request. Each token that it generates is simply its seed, since no model runs."""
        self._scheduler.add(request)
        self._arrived.append(request.attempt)
        self._wake()

    def _wake(self) -> None:
        if not self._busy:
            self._busy = True
            self._replay.clock.call_at(self._replay.clock.now_s, self._begin_step)

    def _begin_step(self) -> None:
        step = self._scheduler.schedule()
        for load in self._scheduler.transfers.take_loads():
            self._load(load)
        self._busy = step is not None
        if step is None:
            self._report()
        else:
            step_s = self._timing.step_s(step)
            self._replay.clock.call_at(self._replay.clock.now_s + step_s, partial(self._end_step, step, step_s))

    def _end_step(self, step: SchedulerOutput, step_s: float) -> None:
        self._stats.record(step, step_s)
        self._token_of |= {new.req_index: [new.request.sampling.seed] for new in step.new_requests}
        deltas = self._scheduler.update_from_output(ModelRunnerOutput(self._token_of))
        # A real worker reports when its queues change, and at each heartbeat. Here a new block counts as a heartbeat.
        has_news = self._arrived or self._prefilling or self._kv_cache.num_used_blocks != self._reported_in_use
        if has_news or any(delta.finish for delta in deltas):
            self._report()
        self._replay.on_deltas(deltas)
        self._begin_step()

    def _load(self, load: KVLoadRequest) -> None:
        """Loads what the host tier has, for one request at a time, and then asks the peer, if any, for the rest."""
        clock = self._replay.clock
        if blocks := self._host.match(load.hashes):
            took_s = blocks * self._replay.block_size / self._host_tokens_per_s
            self._bus_free_s = max(clock.now_s, self._bus_free_s) + took_s
            clock.call_at(self._bus_free_s, partial(self._end_host_load, load, blocks))
        elif load.hashes and load.address:
            self._replay.workers[load.address]._serve_fetch(load, self)
        else:
            clock.call_at(clock.now_s, partial(self._end_fetch, load, blocks=0, took_s=0))

    def _end_host_load(self, load: KVLoadRequest, blocks: int) -> None:
        self._scheduler.transfers.receive(load.attempt, load.hashes[:blocks], from_peer=False)
        self._load(structs.replace(load, hashes=load.hashes[blocks:]))

    def _serve_fetch(self, load: KVLoadRequest, peer: "VirtualWorker") -> None:
        """Lends the blocks that are written or in the host tier, even in mid-step. Fetches take turns on the link."""
        clock, (written,) = self._replay.clock, self._kv_cache.written_blocks(load.hashes)
        blocks = len(written) + self._host.match(load.hashes[len(written) :])
        self._link_free_s = max(clock.now_s, self._link_free_s) + self._timing.fetch_s(blocks * self._replay.block_size)
        clock.call_at(self._link_free_s, partial(peer._end_fetch, load, blocks, self._link_free_s - clock.now_s))

    def _end_fetch(self, load: KVLoadRequest, blocks: int, took_s: float) -> None:
        if blocks:
            self._stats.fetch_tokens_per_s.add(blocks * self._replay.block_size, took_s)
            self._scheduler.transfers.receive(load.attempt, load.hashes[:blocks])
        self._scheduler.transfers.end_fetch(load.attempt)
        self._wake()

    def _report(self) -> None:
        router, now_s = self._replay.router, self._replay.clock.now_s
        self._announce(None, *self._kv_cache.take_changes())
        for prefix in self._scheduler.transfers.take_saves():
            self._announce("host", *self._host.save(prefix.hashes))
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
