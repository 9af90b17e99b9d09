"""The router without its sockets: messages and the time go in, and replies come out. The replay runs it too."""

from collections import defaultdict
from functools import reduce
from itertools import starmap

import numpy as np

from ..protocol.blocks import BlockHash, last_snapshot
from ..protocol.routing import CacheEvents, Hello, Load, Member, Placement, Resync, Route, Tier, WorkerId, WorkerInfo
from .demand import Demand
from .index import FULL_ATTENTION, CacheGroups, TieredIndex
from .load_tracker import LoadTracker
from .policy import Policy, RoutingContext, least_delay
from .registry import WorkerRegistry
from .table import Column, Mask, WorkerTable, count_true


class Router:
    """Tracks the workers' caches and load, and places each request with a policy.

    The registry, the table, the cache index and the load tracker always hold the same set of workers.
    """

    def __init__(self, policy: Policy = least_delay) -> None:
        self._policy = policy
        self._registry = WorkerRegistry()
        self._table = WorkerTable()
        self._cache = TieredIndex()
        self._groups: dict[str, CacheGroups] = {}  # by `kv_key`
        self._tracker = LoadTracker(self._table)
        self._demand: defaultdict[str, Demand] = defaultdict(Demand)  # by model

    @property
    def fleet_version(self) -> int:
        """A counter that rises whenever a worker joins, leaves or changes its state."""
        return self._registry.version

    def members(self) -> list[Member]:
        return [
            Member(info, *self._tracker.reported(self._table.rows[info.id])) for info in self._registry.workers.values()
        ]

    def register(self, hello: Hello, now_s: float) -> None:
        """Registers a worker from its `Hello`, and replaces whatever was known of its cache."""
        info = hello.worker
        if (known := self._registry.workers.get(info.id)) and (known.address, known.pid) != (info.address, info.pid):
            self._forget(info.id)  # a new process under an old id inherits no reservations or rates
        self._registry.register(hello, now_s)
        row = self._table.upsert(info)
        if card := info.card:
            self._groups[card.kv_key] = CacheGroups.of(card)
        self._cache.forget(row)
        self._cache.update(row, None, hello.blocks, removed=[])
        for tier, blocks in hello.tier_blocks.items():
            self._cache.update(row, tier, blocks, removed=[])
        self._tracker.report(row, hello.occupancy)

    def update(self, message: CacheEvents | Load, now_s: float) -> Resync | None:
        """Applies a worker's report. Returns a `Resync` to send back if some of its cache events were missed."""
        in_sequence = self._registry.observe(message, now_s)
        if (row := self._table.rows.get(message.worker)) is not None:
            match message:
                case CacheEvents(_, _, stored, removed, tier) if in_sequence:
                    self._cache.update(row, tier, stored, removed)
                case Load():  # valid even if cache events before it were lost
                    self._tracker.reconcile(row, message, now_s)
                    self._table.set_rates(row, message.rates)
        return None if in_sequence else self._registry.resync(message.worker, now_s)

    def place(self, route: Route, now_s: float) -> Placement:
        """Picks a worker for a request, and reserves the request's load there."""
        if (context := self._context_for(route)) is None:
            return Placement(route.attempt, route.source if route.may_stay else None)
        decision = self._policy(context)
        self._tracker.reserve(
            decision.worker, route, decision.uncached_tokens, now_s, decision.fetch, decision.moving_tokens
        )
        fetch_from = None if decision.fetch is None else self._table.worker[decision.fetch.peer]
        decoder = None if decision.likely_decoder is None else self._table.worker[decision.likely_decoder]
        return Placement(route.attempt, self._table.worker[decision.worker], fetch_from, decision.prefill_only, decoder)

    def expire(self, now_s: float) -> list[WorkerInfo]:
        """Forgets the workers that have fallen silent, and returns them."""
        silent = self._registry.expire(now_s)
        for worker in silent:
            self._forget(worker.id)
        return silent

    def _forget(self, worker: WorkerId) -> None:
        row = self._table.rows[worker]
        self._cache.forget(row)
        self._tracker.forget(row)
        self._table.remove(worker)

    def _context_for(self, route: Route) -> RoutingContext | None:
        """What the policy needs to place this request, or None if no worker can take it."""
        table = self._table
        usable = table.serving(route.model, route.blocks)
        for worker in route.avoid:
            if worker in table.rows:
                usable[table.rows[worker]] = False
        candidates = usable & table.ready & (table.max_model_len >= route.context_tokens)
        has_adapter = None
        if route.adapter is not None:
            candidates &= table.max_lora_rank >= route.adapter_rank
            has_adapter = table.with_adapter(route.adapter)
            if route.may_stay:
                candidates &= has_adapter | (table.free_adapter_slots > 0)
        if route.may_stay:  # a live stream moves only where it can run at once, since a queue would pause it
            candidates &= (table.free_slots >= route.choices) & (table.free_tokens >= route.tokens)
            if route.source in table.rows and not table.is_prefill[table.rows[route.source]]:
                candidates &= ~table.is_prefill
        if not count_true(candidates):
            return None
        # A worker holds blocks of its own key only, so at most one of the chains matches it.
        chains = [(chain, len(table), self._groups.get(key, FULL_ATTENTION)) for key, chain in route.blocks.items()]
        cached = reduce(np.maximum, starmap(self._cache.match, chains))
        being_computed = (groups.once_computed(self._tracker.match(chain), len(chain)) for chain, _, groups in chains)
        reserved = reduce(np.maximum, being_computed)
        source = None if route.source is None else table.rows.get(route.source)
        if source is not None and not (usable[source] and table.serves_kv[source]):
            source = None
        if source is not None and route.resuming:
            # The source has computed the whole request, though its latest cache events may not have arrived.
            key = table.kv_key[source]
            length = len(route.blocks[key])
            cached[source] = last_snapshot(length) if self._groups[key].state_tokens else length
        expected = np.maximum(cached, reserved * table.reuses_prefixes)
        hot = self._hot_blocks(route, candidates, cached, expected)
        size = table.block_size
        tiers = {tier: blocks * size for tier, blocks in self._tier_blocks(chains).items()}
        lengths = cached * size, expected * size, hot * size
        state_tokens = max([groups.state_tokens for _, _, groups in chains])
        queues = self._tracker.tenants.queues_for(route)
        return RoutingContext(route, table, queues, candidates, source, *lengths, tiers, state_tokens, has_adapter)

    def _tier_blocks(self, chains: list[tuple[list[BlockHash], int, CacheGroups]]) -> dict[Tier, Column]:
        """For each tier, how many of the request's blocks each worker has in it, a quicker tier or its pool."""
        matches = list(starmap(self._cache.match_tiers, chains))
        return {tier: reduce(np.maximum, (each[tier] for each in matches)) for tier in matches[0]}

    def _hot_blocks(self, route: Route, candidates: Mask, cached: Column, expected: Column) -> int:
        """Records demand for the longest cached prefix. Returns its blocks if too few workers hold it, or else 0."""
        demand, cached = self._demand[route.model], cached * candidates
        holder = cached.argmax()
        length = int(cached.item(holder))
        prefix = route.blocks[self._table.kv_key[holder]][length - 1] if length else None
        demand.record(prefix, workers=count_true(candidates))
        return length if prefix and demand.exceeds(prefix, holders=count_true(expected[candidates] >= length)) else 0
