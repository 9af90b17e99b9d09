"""The load book: what each worker last reported, plus the requests placed on it that its reports do not show yet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..protocol.blocks import BlockHash
from ..protocol.generation import AttemptId
from ..protocol.routing import SILENCE_S, Load, Occupancy, Route
from .index import BlockIndex
from .table import Column, Row, WorkerTable

BOOKING_TIMEOUT_S = SILENCE_S
"""A request that has not reached its worker by then never will: its frontend has died or gone elsewhere."""


@dataclass(frozen=True, slots=True)
class _Booking:
    requests: int
    tokens: int
    expires_s: float


@dataclass(slots=True)
class _Account:
    reported: Occupancy
    in_transit: dict[AttemptId, _Booking] = field(default_factory=dict)
    unannounced: dict[AttemptId, list[BlockHash]] = field(default_factory=dict)  # in transit or prefilling
    claims: Counter[BlockHash] = field(default_factory=Counter)  # how many of those have each block


class LoadBook:
    """A placement books load until the request reaches its worker, and blocks until the worker has announced them.

    The book keeps the table's columns of load up to date.
    """

    def __init__(self, table: WorkerTable) -> None:
        self._table = table
        self._accounts: dict[Row, _Account] = {}
        self._blocks = BlockIndex()
        self._placements = 0

    def reported(self, row: Row) -> Occupancy:
        return self._accounts[row].reported

    def report(self, row: Row, occupancy: Occupancy) -> None:
        """Takes a worker's own figures, and opens its account if it is new."""
        self._accounts.setdefault(row, _Account(occupancy)).reported = occupancy
        self._total_up(row)

    def book(self, row: Row, route: Route, uncached_tokens: int, now_s: float) -> None:
        account = self._accounts[row]
        account.in_transit[route.attempt] = _Booking(route.choices, uncached_tokens, now_s + BOOKING_TIMEOUT_S)
        if route.attempt not in account.unannounced:  # a frontend may ask twice
            account.unannounced[route.attempt] = route.blocks
            account.claims.update(route.blocks)
            self._blocks.add(row, route.blocks)
        self._placements += 1
        self._table.last_placement[row] = self._placements
        self._total_up(row)

    def settle(self, row: Row, load: Load, now_s: float) -> None:
        """Ends the bookings that `load` accounts for, and those that are overdue."""
        account = self._accounts[row]
        arrived = {*load.arrived, *load.prefilling}  # the `Load` that told of an arrival may have been lost
        account.in_transit = {
            attempt: booking
            for attempt, booking in account.in_transit.items()
            if attempt not in arrived and now_s < booking.expires_s
        }
        for attempt in set(account.unannounced).difference(account.in_transit, load.prefilling):
            self._release(row, account.unannounced.pop(attempt))
        self.report(row, load.occupancy)

    def forget(self, row: Row) -> None:
        del self._accounts[row]
        self._blocks.forget(row)

    def match(self, blocks: Sequence[BlockHash]) -> Column:
        """How many of the leading `blocks` each worker will have once it has computed the prompts booked on it."""
        return self._blocks.match(blocks, len(self._table))

    def _release(self, row: Row, blocks: list[BlockHash]) -> None:
        claims = self._accounts[row].claims
        for block in blocks:
            if others := claims.pop(block) - 1:
                claims[block] = others
        self._blocks.remove(row, (block for block in blocks if block not in claims))

    def _total_up(self, row: Row) -> None:
        account = self._accounts[row]
        bookings = account.in_transit.values()
        requests, tokens = sum(each.requests for each in bookings), sum(each.tokens for each in bookings)
        self._table.set_load(row, account.reported, requests, tokens)
