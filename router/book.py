"""The load book: what each worker last reported, plus the requests placed on it that its reports do not show yet."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..protocol.blocks import BlockHash
from ..protocol.generation import AttemptId
from ..protocol.routing import SILENCE_S, Load, Occupancy, Route, WorkerId
from .index import BlockIndex

BOOKING_TIMEOUT_S = SILENCE_S
"""A request that has not reached its worker by then never will: its frontend has died or gone elsewhere."""


@dataclass(frozen=True, slots=True)
class _Booking:
    requests: int
    tokens: int
    expires_s: float


@dataclass(slots=True)
class Account:
    """One worker's load. The totals are kept rather than derived, as each placement reads them for every worker."""

    reported: Occupancy = field(default_factory=Occupancy)
    requests: int = 0  # running, waiting and in transit
    queued_tokens: int = 0  # prompt tokens left to compute for those
    last_placement: int = 0  # placements are numbered from 1, across the fleet
    in_transit: dict[AttemptId, _Booking] = field(default_factory=dict)
    unannounced: set[AttemptId] = field(default_factory=set)  # in transit or prefilling: their blocks are booked

    def total_up(self) -> None:
        bookings = self.in_transit.values()
        self.requests = self.reported.running + self.reported.waiting + sum(booking.requests for booking in bookings)
        self.queued_tokens = self.reported.queued_tokens + sum(booking.tokens for booking in bookings)


class LoadBook:
    """A placement books load until the request reaches its worker, and blocks until the worker has announced them."""

    def __init__(self) -> None:
        self.accounts: dict[WorkerId, Account] = {}
        self._blocks: BlockIndex[tuple[WorkerId, AttemptId]] = BlockIndex()
        self._placements = 0

    def report(self, worker: WorkerId, occupancy: Occupancy) -> None:
        """Takes a worker's own figures, and opens its account if it is new."""
        account = self.accounts.setdefault(worker, Account())
        account.reported = occupancy
        account.total_up()

    def book(self, worker: WorkerId, route: Route, uncached_tokens: int, now_s: float) -> None:
        self._placements += 1
        account = self.accounts[worker]
        account.last_placement = self._placements
        account.in_transit[route.attempt] = _Booking(route.choices, uncached_tokens, now_s + BOOKING_TIMEOUT_S)
        account.unannounced.add(route.attempt)
        account.total_up()
        self._blocks.add((worker, route.attempt), route.blocks)

    def settle(self, load: Load, now_s: float) -> None:
        """Ends the bookings that `load` accounts for, and those that are overdue."""
        account = self.accounts[load.worker]
        arrived = {*load.arrived, *load.prefilling}  # the `Load` that told of an arrival may have been lost
        account.in_transit = {
            attempt: booking
            for attempt, booking in account.in_transit.items()
            if attempt not in arrived and now_s < booking.expires_s
        }
        for attempt in account.unannounced.difference(account.in_transit, load.prefilling):
            account.unannounced.remove(attempt)
            self._blocks.forget((load.worker, attempt))
        self.report(load.worker, load.occupancy)

    def forget(self, worker: WorkerId) -> None:
        for attempt in self.accounts.pop(worker).unannounced:
            self._blocks.forget((worker, attempt))

    def match(self, blocks: Sequence[BlockHash]) -> dict[WorkerId, int]:
        """How many of the leading `blocks` each worker will have once it has computed the prompts booked on it."""
        lengths: dict[WorkerId, int] = {}
        for (worker, _), length in self._blocks.match(blocks).items():
            lengths[worker] = max(length, lengths.get(worker, 0))
        return lengths
