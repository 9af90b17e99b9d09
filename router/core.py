"""The router without its sockets: messages and the time go in, and replies come out. It runs in virtual time too."""

from collections import defaultdict
from functools import reduce

import numpy as np

from ..protocol.routing import CacheEvents, Hello, Load, Member, Placement, Resync, Route, WorkerId, WorkerInfo
from .demand import Demand
from .index import CacheIndex
from .load_tracker import LoadTracker
from .policy import Policy, RoutingContext, least_delay
from .registry import WorkerRegistry
from .table import Column, Mask, WorkerTable, some


class Router:
    """The roster, the table, the cache index and the load book always know the same workers."""

    def __init__(self, policy: Policy = least_delay) -> None:
        self._policy = policy
        self._roster = WorkerRegistry()
        self._table = WorkerTable()
        self._cache = CacheIndex()
        self._book = LoadTracker(self._table)
        self._demand: defaultdict[str, Demand] = defaultdict(Demand)  # by model

    @property
    def fleet_version(self) -> int:
        """Rises whenever a worker joins, leaves or changes its state."""
        return self._roster.version

    def members(self) -> list[Member]:
        return [Member(info, self._book.reported(self._table.rows[info.id])) for info in self._roster.workers.values()]

    def greet(self, hello: Hello, now_s: float) -> None:
        info = hello.worker
        if (known := self._roster.workers.get(info.id)) and (known.address, known.pid) != (info.address, info.pid):
            self._forget(info.id)  # a replacement has none of the bookings and rates of its namesake
        self._roster.enrol(hello, now_s)
        row = self._table.seat(info)
        self._cache.forget(row)
        self._cache.update(row, hello.blocks, removed=[])
        self._book.report(row, hello.occupancy)

    def update(self, message: CacheEvents | Load, now_s: float) -> Resync | None:
        in_step = self._roster.follow(message, now_s)
        if (row := self._table.rows.get(message.worker)) is not None:
            match message:
                case CacheEvents(_, _, stored, removed) if in_step:
                    self._cache.update(row, stored, removed)
                case Load():  # true even if events before it were lost
                    self._book.settle(row, message, now_s)
                    self._table.set_rates(row, message.rates)
        return None if in_step else self._roster.resync(message.worker, now_s)

    def place(self, route: Route, now_s: float) -> Placement:
        if (survey := self._survey(route)) is None:
            return Placement(route.attempt, route.source if route.may_stay else None)
        decision = self._policy(survey)
        self._book.book(decision.worker, route, decision.uncached_tokens, now_s, decision.loan)
        fetch_from = None if decision.loan is None else self._table.worker[decision.loan.peer]
        return Placement(route.attempt, self._table.worker[decision.worker], fetch_from, decision.prefill_only)

    def expire(self, now_s: float) -> list[WorkerInfo]:
        """Forgets the workers that have fallen silent, and returns them."""
        silent = self._roster.expire(now_s)
        for worker in silent:
            self._forget(worker.id)
        return silent

    def _forget(self, worker: WorkerId) -> None:
        row = self._table.rows[worker]
        self._cache.forget(row)
        self._book.forget(row)
        self._table.vacate(worker)

    def _survey(self, route: Route) -> RoutingContext | None:
        table = self._table
        usable = table.serving(route.model, route.blocks)
        for worker in route.avoid:
            if worker in table.rows:
                usable[table.rows[worker]] = False
        candidates = usable & table.ready
        if route.may_stay:  # in a queue it would only pause
            candidates &= (table.vacant_slots >= route.choices) & (table.free_tokens >= route.tokens)
        if not some(candidates):
            return None
        # A worker holds blocks of its own key only, so at most one of the chains matches it.
        cached = reduce(np.maximum, (self._cache.match(chain, len(table)) for chain in route.blocks.values()))
        booked = reduce(np.maximum, map(self._book.match, route.blocks.values()))
        source = None if route.source is None else table.rows.get(route.source)
        if source is not None and not (usable[source] and table.lends[source]):
            source = None
        if source is not None and route.resuming:
            cached[source] = len(route.blocks[table.kv_key[source]])  # its latest events may not be here yet
        expected = np.maximum(cached, booked * table.reuses)
        hot = self._hot_blocks(route, candidates, cached, expected)
        size = table.block_size
        return RoutingContext(route, table, candidates, source, cached * size, expected * size, hot * size)

    def _hot_blocks(self, route: Route, candidates: Mask, cached: Column, expected: Column) -> int:
        """The length of the longest cached prefix if too few of the candidates hold it, or else 0."""
        demand, cached = self._demand[route.model], cached * candidates
        holder = cached.argmax()
        length = int(cached.item(holder))
        prefix = route.blocks[self._table.kv_key[holder]][length - 1] if length else None
        demand.note(prefix, workers=some(candidates))
        return length if prefix and demand.exceeds(prefix, holders=some(expected[candidates] >= length)) else 0
