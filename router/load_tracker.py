"""The load book: what each worker last reported, plus the requests placed on it that its reports do not show yet."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from ..protocol.blocks import BlockHash
from ..protocol.generation import AttemptId
from ..protocol.routing import SILENCE_S, Load, Occupancy, Route
from .index import BlockIndex
from .table import Column, Row, WorkerTable

BOOKING_TIMEOUT_S = SILENCE_S
"""A request that has not reached its worker by then never will: its frontend has died or gone elsewhere."""


class KVFetch(Struct, frozen=True):
    """KV that a request is to fetch."""

    peer: Row
    tokens: int


class _Booking(Struct, frozen=True):
    requests: int
    tokens: int
    expires_s: float


@dataclass(slots=True)
class _Account:
    reported: Occupancy
    in_transit: dict[AttemptId, _Booking] = field(default_factory=dict)
    unannounced: dict[AttemptId, list[BlockHash]] = field(default_factory=dict)  # in transit or prefilling
    loans: dict[AttemptId, KVFetch] = field(default_factory=dict)  # to some of those


class LoadTracker:
    """A placement books load until the request reaches its worker, and its blocks and fetch until its prefill ends.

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

    def book(self, row: Row, route: Route, uncached_tokens: int, now_s: float, loan: KVFetch | None = None) -> None:
        account = self._accounts[row]
        account.in_transit[route.attempt] = _Booking(route.choices, uncached_tokens, now_s + BOOKING_TIMEOUT_S)
        blocks = route.blocks[self._table.kv_key[row]]
        self._blocks.add(row, account.unannounced.setdefault(route.attempt, blocks))
        if loan and route.attempt not in account.loans:
            account.loans[route.attempt] = loan
            self._table.lent_tokens[loan.peer] += loan.tokens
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
            self._release(row, attempt)
        self.report(row, load.occupancy)

    def forget(self, row: Row) -> None:
        for attempt in list(self._accounts[row].unannounced):
            self._release(row, attempt)
        del self._accounts[row]
        for account in self._accounts.values():
            account.loans = {attempt: loan for attempt, loan in account.loans.items() if loan.peer != row}

    def match(self, blocks: Sequence[BlockHash]) -> Column:
        """How many of the leading `blocks` each worker will have once it has computed the prompts booked on it."""
        return self._blocks.match(blocks, len(self._table))

    def _release(self, row: Row, attempt: AttemptId) -> None:
        account = self._accounts[row]
        blocks = account.unannounced.pop(attempt)
        self._blocks.remove(row, blocks[_longest_shared(blocks, account.unannounced.values()) :])
        if loan := account.loans.pop(attempt, None):
            self._table.lent_tokens[loan.peer] -= loan.tokens

    def _total_up(self, row: Row) -> None:
        account = self._accounts[row]
        requests = tokens = 0
        for booking in account.in_transit.values():
            requests += booking.requests
            tokens += booking.tokens
        self._table.set_load(row, account.reported, requests, tokens)


def _longest_shared(blocks: list[BlockHash], others: Iterable[list[BlockHash]]) -> int:
    """How many of the leading `blocks` are in any of the `others`. Equal hashes mean equal prefixes."""
    shared = 0
    for other in others:
        end = min(len(blocks), len(other))
        while shared < end and blocks[shared] == other[shared]:
            shared += 1
    return shared
