"""Decides which request a worker serves next, and which one gives up its slot. It counts steps, and needs no clock."""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Reversible
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Generic, Protocol, TypeVar

from ...protocol.generation import Tenant, WorkerRequest

HEAD_START_TOKENS = 1024
"""The most credit that a tenant keeps from using less than its share. It lets a few prompts through without a wait."""

MARGIN_TOKENS = 256
"""How far a tenant that has a slot must fall behind before it takes another's. Smaller gaps close as requests end."""

PATIENCE_STEPS = 256
"""This many steps after its arrival, a waiting request may be raised to the best priority on the worker."""


class Item(Protocol):
    """An engine's record of one request."""

    @property
    def request(self) -> WorkerRequest: ...


T = TypeVar("T", bound=Item)


@dataclass(eq=False, slots=True)
class Lane(Generic[T]):
    """The requests of one tenant at one priority."""

    priority: int
    tenant: Tenant
    lead: float  # the tokens that it has been served beyond its priority's level, over its weight
    waiting: deque[T] = field(default_factory=deque)  # in the order of service
    running: dict[T, None] = field(default_factory=dict)  # oldest first

    def slots(self, more: int = 0) -> float:
        """Its slots over its weight, if it had this many more."""
        return (len(self.running) + more) / self.tenant.weight


@dataclass(slots=True)
class _Place(Generic[T]):
    lane: Lane[T]
    arrival: int
    arrival_step: int


class FairPolicy(Generic[T]):
    """Orders requests by priority, then by the tokens that their tenants have been served for their weights, then by
    arrival. With one tenant and one priority, that is first come, first served.

    Its length is the number of waiting requests.
    """

    def __init__(self) -> None:
        self._lanes: dict[tuple[int, str], Lane[T]] = {}  # an empty one stays until it has no lead left
        self._places: dict[T, _Place[T]] = {}  # in the order of arrival
        self._arrivals = count()
        self._num_waiting = self._steps = 0
        self._raised: T | None = None

    def __len__(self) -> int:
        return self._num_waiting

    def lanes(self) -> list[Lane[T]]:
        """The lanes that have requests, in the order of service."""
        return sorted([lane for lane in self._lanes.values() if lane.waiting or lane.running], key=self._rank)

    def lane_of(self, item: T) -> Lane[T]:
        return self._places[item].lane

    def add(self, item: T, passes: Callable[[T], bool] | None = None) -> None:
        """Queues an arrival: last in its lane or, given `passes`, before the first request there that it passes."""
        lane = self._lane(item.request.priority, item.request.tenant)
        self._places[item] = _Place(lane, next(self._arrivals), self._steps)
        ahead = list(takewhile(lambda each: not passes(each), lane.waiting)) if passes else lane.waiting
        lane.waiting.insert(len(ahead), item)
        self._num_waiting += 1

    def start(self, item: T) -> None:
        lane = self.lane_of(item)
        lane.waiting.remove(item)
        lane.running[item] = None
        self._num_waiting -= 1

    def requeue(self, preempted: T) -> None:
        lane = self.lane_of(preempted)
        del lane.running[preempted]
        lane.waiting.appendleft(preempted)
        self._num_waiting += 1

    def remove(self, item: T) -> None:
        lane = self._places.pop(item).lane
        if item in lane.running:
            del lane.running[item]
        else:
            lane.waiting.remove(item)
            self._num_waiting -= 1
        if item is self._raised:
            self._raised = None

    def charge(self, item: T, prompt_tokens: int) -> None:
        lane = self.lane_of(item)
        lane.lead += prompt_tokens / lane.tenant.weight

    def end_step(self, unfinished: Iterable[T] = ()) -> None:
        """Charges a token for each running request. The `unfinished` ones have prompt tokens left to compute."""
        backlogged = {self.lane_of(item) for item in unfinished}
        by_priority = defaultdict(list)
        for lane in self._lanes.values():
            lane.lead += lane.slots()
            by_priority[lane.priority].append(lane)
        for lanes in by_priority.values():
            self._level(lanes, [lane for lane in lanes if lane.waiting or lane in backlogged])
        self._steps += 1
        if len(by_priority) > 1 and self._steps % PATIENCE_STEPS == 0:
            self._raise_oldest()

    def choose_preempted(self, running: Reversible[T]) -> T:
        """Who gives way when blocks run out: of the worst priority, the newest of the tenant with the most slots.

        The `running` come oldest first.
        """
        return max(reversed(running), key=lambda item: _excess(self.lane_of(item)))

    def displaceable(self, item: T, spared: Container[T], has_had_turn: Callable[[T], bool]) -> Iterator[T]:
        """The running requests that owe their room to a waiting one, in the order in which they should give it up.

        They have a worse priority, or a tenant that has both more slots and more tokens for its weight.
        """
        own = self.lane_of(item)
        for lane in sorted([lane for lane in self._lanes.values() if lane.running], key=_excess, reverse=True):
            if _excess(lane) <= _excess(own):
                return
            newest_first = (each for each in reversed(lane.running) if each not in spared)
            if lane.priority > own.priority:
                yield from newest_first
            elif _is_behind(own, lane):
                # If the other tenant would then have the same claim, the two take turns with the slot.
                is_settled = own.slots(1) <= lane.slots(-1) or (not own.running and len(lane.running) > 1)
                yield from newest_first if is_settled else filter(has_had_turn, newest_first)

    def _lane(self, priority: int, tenant: Tenant) -> Lane[T]:
        if (lane := self._lanes.get((priority, tenant.id))) is None:
            lane = self._lanes[priority, tenant.id] = Lane(priority, tenant, _least_lead(tenant))
        lane.tenant = tenant  # a reload may have changed its weight
        return lane

    def _rank(self, lane: Lane[T]) -> tuple[int, float, int]:
        return lane.priority, lane.lead, self._places[next(iter(lane.waiting or lane.running))].arrival

    def _level(self, lanes: list[Lane[T]], backlogged: list[Lane[T]]) -> None:
        """Moves one priority's level up to the least served of the lanes that want more, or else to the most served.

        So tokens that nobody else wanted are no debt, and a share that was not used is little credit.
        """
        level = min(lane.lead for lane in backlogged) if backlogged else max(lane.lead for lane in lanes)
        for lane in lanes:
            lane.lead -= max(level, 0)
            if lane.lead <= (least := _least_lead(lane.tenant)):
                lane.lead = least
            if not (lane.waiting or lane.running) and (lane.lead == least or not backlogged):
                del self._lanes[lane.priority, lane.tenant.id]

    def _raise_oldest(self) -> None:
        """Moves the oldest request that waits behind a better priority to the front of its tenant's lane at the best.

        The next is raised only when that one has ended, so a flood at a poor priority takes at most one slot this way.
        """
        best = min((place.lane.priority for place in self._places.values()), default=0)
        for item in self._places if self._raised is None else [self._raised]:
            place = self._places[item]
            is_overdue = item not in place.lane.running and self._steps - place.arrival_step >= PATIENCE_STEPS
            if is_overdue and place.lane.priority > best:
                place.lane.waiting.remove(item)
                place.lane, self._raised = self._lane(best, place.lane.tenant), item
                place.lane.waiting.appendleft(item)
                return


def _least_lead(tenant: Tenant) -> float:
    return -HEAD_START_TOKENS / tenant.weight


def _excess(lane: Lane[T]) -> tuple[int, float]:
    """The greater this is, the sooner a lane gives up a slot."""
    return lane.priority, lane.slots()


def _is_behind(lane: Lane[T], other: Lane[T]) -> bool:
    """Whether a lane has been served fewer tokens for its weight than another, by enough to take a slot from it.

    The other's credit does not shut out a lane that has no slot and little debt. Or a flood would begin by making a
    light tenant wait for its whole head start.
    """
    margin = MARGIN_TOKENS / lane.tenant.weight
    if lane.running:
        return lane.lead + margin <= other.lead
    return lane.lead <= other.lead or (other.lead < 0 and lane.lead <= margin)
