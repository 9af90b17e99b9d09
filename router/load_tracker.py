"""Tracks each worker's load: what it last reported, plus the requests placed on it that no report shows yet."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from ..protocol.adapter import AdapterId
from ..protocol.blocks import BlockHash
from ..protocol.generation import AttemptId, Tenant
from ..protocol.routing import SILENCE_S, Load, Occupancy, Rates, Route, TenantLoad
from .index import BlockIndex
from .table import Column, Row, WorkerTable
from .tenants import TenantCounts

RESERVATION_TIMEOUT_S = SILENCE_S
"""A reservation ends if its request has not reached the worker by then: the frontend has died or gone elsewhere."""


class KVFetch(Struct, frozen=True):
    """A planned fetch of a request's KV from a peer."""

    peer: Row
    tokens: int


class _Reservation(Struct, frozen=True):
    """The load that a placed request adds to its worker, until the worker's own reports include it."""

    tenant: Tenant
    requests: int
    tokens: int
    expires_s: float
    adapter: AdapterId | None


@dataclass(slots=True)
class _WorkerLoad:
    """One worker's last report, and what has been placed on it since."""

    reported: Occupancy
    rates: Rates = field(default_factory=Rates)
    tenants: list[TenantLoad] = field(default_factory=list)
    in_transit: dict[AttemptId, _Reservation] = field(default_factory=dict)
    unannounced: dict[AttemptId, list[BlockHash]] = field(default_factory=dict)  # in transit or prefilling
    fetches: dict[AttemptId, KVFetch] = field(default_factory=dict)  # planned for unannounced attempts
    moving: dict[AttemptId, int] = field(default_factory=dict)  # the tokens that those are to load or fetch
    # These two sum up `in_transit`, so that a placement costs no more in a burst, or while a worker is silent.
    reserved: dict[Tenant, TenantLoad] = field(default_factory=dict)
    reserved_adapters: set[AdapterId] = field(default_factory=set)

    def reserve(self, attempt: AttemptId, reservation: _Reservation) -> None:
        if attempt in self.in_transit:
            self.keep_only(self.in_transit | {attempt: reservation})
            return
        self.in_transit[attempt] = reservation
        tenant, requests, tokens = reservation.tenant, reservation.requests, reservation.tokens
        if before := self.reserved.get(tenant):
            requests, tokens = requests + before.requests, tokens + before.queued_tokens
        self.reserved[tenant] = TenantLoad(tenant, requests, tokens)
        if reservation.adapter:
            self.reserved_adapters.add(reservation.adapter)

    def keep_only(self, in_transit: dict[AttemptId, _Reservation]) -> None:
        self.in_transit, self.reserved, self.reserved_adapters = {}, {}, set()
        for attempt, reservation in in_transit.items():
            self.reserve(attempt, reservation)


class LoadTracker:
    """Adds each placement to its worker's load at once, and keeps the table's load columns up to date.

    A placement reserves load until the request reaches its worker. It reserves its blocks and its fetch until its
    prefill ends.
    """

    def __init__(self, table: WorkerTable) -> None:
        self.tenants = TenantCounts(table)
        self._table = table
        self._loads: dict[Row, _WorkerLoad] = {}
        self._blocks = BlockIndex()
        self._placements = 0

    def reported(self, row: Row) -> tuple[Occupancy, Rates]:
        return self._loads[row].reported, self._loads[row].rates

    def report(self, row: Row, occupancy: Occupancy) -> None:
        """Records a worker's own figures, and starts to track the worker if it is new."""
        self._loads.setdefault(row, _WorkerLoad(occupancy)).reported = occupancy
        self._update_table(row)

    def reserve(
        self,
        row: Row,
        route: Route,
        uncached_tokens: int,
        now_s: float,
        fetch: KVFetch | None = None,
        moving_tokens: int = 0,
    ) -> None:
        """Counts a request that has just been placed: its load, its prompt's blocks and its fetch."""
        worker_load = self._loads[row]
        expires_s = now_s + RESERVATION_TIMEOUT_S
        worker_load.reserve(
            route.attempt, _Reservation(route.tenant, route.choices, uncached_tokens, expires_s, route.adapter)
        )
        blocks = route.blocks[self._table.kv_key[row]]
        self._blocks.add(row, worker_load.unannounced.setdefault(route.attempt, blocks))
        if fetch and route.attempt not in worker_load.fetches:
            worker_load.fetches[route.attempt] = fetch
            self._table.outgoing_tokens[fetch.peer] += fetch.tokens
        if moving_tokens:
            worker_load.moving[route.attempt] = moving_tokens
        self._placements += 1
        self._table.last_placement[row] = self._placements
        self._update_table(row)

    def reconcile(self, row: Row, load: Load, now_s: float) -> None:
        """Records a worker's `Load`, and ends the reservations that it includes or that have timed out."""
        worker_load = self._loads[row]
        arrived = {*load.arrived, *load.prefilling}  # the `Load` that told of an arrival may have been lost
        still_in_transit = {
            attempt: reservation
            for attempt, reservation in worker_load.in_transit.items()
            if attempt not in arrived and now_s < reservation.expires_s
        }
        worker_load.keep_only(still_in_transit)
        for attempt in set(worker_load.unannounced).difference(worker_load.in_transit, load.prefilling):
            self._release(row, attempt)
        worker_load.rates, worker_load.tenants = load.rates, load.tenants
        self.report(row, load.occupancy)

    def forget(self, row: Row) -> None:
        for attempt in list(self._loads[row].unannounced):
            self._release(row, attempt)
        del self._loads[row]
        self.tenants.set_loads(row, [])
        for worker_load in self._loads.values():
            worker_load.fetches = {
                attempt: fetch for attempt, fetch in worker_load.fetches.items() if fetch.peer != row
            }

    def match(self, blocks: Sequence[BlockHash]) -> Column:
        """For each worker, how many of the leading `blocks` are in the prompts that are reserved on it."""
        return self._blocks.match(blocks, len(self._table))

    def _release(self, row: Row, attempt: AttemptId) -> None:
        """Ends an attempt's reservation of its fetch, and of the blocks that no other reserved prompt shares."""
        worker_load = self._loads[row]
        blocks = worker_load.unannounced.pop(attempt)
        if blocks:
            self._blocks.remove(row, blocks[_longest_shared(blocks, worker_load.unannounced.values()) :])
        worker_load.moving.pop(attempt, None)
        if fetch := worker_load.fetches.pop(attempt, None):
            self._table.outgoing_tokens[fetch.peer] -= fetch.tokens

    def _update_table(self, row: Row) -> None:
        worker_load = self._loads[row]
        requests = tokens = 0
        for reserved in worker_load.reserved.values():
            requests += reserved.requests
            tokens += reserved.queued_tokens
        self._table.set_load(row, worker_load.reported, requests, tokens)
        if self._table.max_lora_rank.item(row):
            self._table.set_adapters(row, worker_load.reported, worker_load.reserved_adapters)
        keyed = [each for each in worker_load.reserved.values() if each.tenant.id]
        self.tenants.set_loads(row, worker_load.tenants + keyed)
        # A worker reports the tokens that it is trying to load, and the router knows how many it expects to be found.
        unsent = sum(moving for attempt, moving in worker_load.moving.items() if attempt in worker_load.in_transit)
        under_way = min(sum(worker_load.moving.values()) - unsent, worker_load.reported.loading_tokens)
        self._table.moving_tokens[row] = unsent + under_way


def _longest_shared(blocks: list[BlockHash], others: Iterable[list[BlockHash]]) -> int:
    """How many of the leading `blocks` are in any of the `others`. Equal hashes mean equal prefixes."""
    shared = 0
    for other in others:
        end = min(len(blocks), len(other))
        while shared < end and blocks[shared] == other[shared]:
            shared += 1
    return shared
