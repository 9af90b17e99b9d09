"""Decides which request a worker serves next, and which one gives up its slot. It counts steps, and needs no clock.

This is weighted fair queueing within each priority. A *flow* is the requests of one tenant at one priority. Its *lead*
is the service that it has had beyond its fair share: tokens over the tenant's weight, and negative if it has credit.
The flow with the least lead is served first.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Reversible
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Generic, Protocol, TypeVar

from ...protocol.generation import Tenant, WorkerRequest

MAX_CREDIT_TOKENS = 1024
"""The most credit that a tenant gains by using less than its share. A new tenant starts with all of it."""

MARGIN_TOKENS = 256
"""A tenant that has a slot must be this far behind another to preempt it. Smaller gaps close as requests end."""

AGING_STEPS = 256
"""This many steps after its arrival, a waiting request may be promoted to the best priority on the worker."""


class Item(Protocol):
    """An engine's record of one request."""

    @property
    def request(self) -> WorkerRequest: ...


T = TypeVar("T", bound=Item)


@dataclass(eq=False, slots=True)
class Flow(Generic[T]):
    """The requests of one tenant at one priority."""

    priority: int
    tenant: Tenant
    lead: float  # see the module's docstring
    waiting: deque[T] = field(default_factory=deque)  # in the order of service
    running: dict[T, None] = field(default_factory=dict)  # oldest first

    def slots(self, more: int = 0) -> float:
        """The flow's running requests, and `more` besides, divided by its tenant's weight."""
        return (len(self.running) + more) / self.tenant.weight


@dataclass(slots=True)
class _Entry(Generic[T]):
    """Which flow a request is in, and when it came."""

    flow: Flow[T]
    arrival: int
    arrival_step: int


class FairPolicy(Generic[T]):
    """Orders requests by priority, then by their flows' leads, then by arrival.

    With one tenant and one priority, that is first come, first served. Its length is the number of waiting requests.
    """

    def __init__(self) -> None:
        self._flows: dict[tuple[int, str], Flow[T]] = {}  # an empty flow stays until its lead has been paid off
        self._entries: dict[T, _Entry[T]] = {}  # in the order of arrival
        self._arrivals = count()
        self._num_waiting = self._steps = 0
        self._promoted: T | None = None

    def __len__(self) -> int:
        return self._num_waiting

    def flows(self) -> list[Flow[T]]:
        """The flows that have requests, in the order of service."""
        return sorted([flow for flow in self._flows.values() if flow.waiting or flow.running], key=self._rank)

    def flow_of(self, item: T) -> Flow[T]:
        return self._entries[item].flow

    def add(self, item: T, passes: Callable[[T], bool] | None = None) -> None:
        """Queues a new request last in its flow, or else before the first one there for which `passes` is true."""
        flow = self._flow(item.request.priority, item.request.tenant)
        self._entries[item] = _Entry(flow, next(self._arrivals), self._steps)
        ahead = list(takewhile(lambda each: not passes(each), flow.waiting)) if passes else flow.waiting
        flow.waiting.insert(len(ahead), item)
        self._num_waiting += 1

    def start(self, item: T) -> None:
        flow = self.flow_of(item)
        flow.waiting.remove(item)
        flow.running[item] = None
        self._num_waiting -= 1

    def requeue(self, preempted: T) -> None:
        flow = self.flow_of(preempted)
        del flow.running[preempted]
        flow.waiting.appendleft(preempted)
        self._num_waiting += 1

    def remove(self, item: T) -> None:
        flow = self._entries.pop(item).flow
        if item in flow.running:
            del flow.running[item]
        else:
            flow.waiting.remove(item)
            self._num_waiting -= 1
        if item is self._promoted:
            self._promoted = None

    def charge(self, item: T, prompt_tokens: int) -> None:
        flow = self.flow_of(item)
        flow.lead += prompt_tokens / flow.tenant.weight

    def end_step(self, unfinished: Iterable[T] = ()) -> None:
        """Charges a token for each running request. The `unfinished` ones have prompt tokens left to compute."""
        backlogged = {self.flow_of(item) for item in unfinished}
        by_priority = defaultdict(list)
        for flow in self._flows.values():
            flow.lead += flow.slots()
            by_priority[flow.priority].append(flow)
        for flows in by_priority.values():
            self._level(flows, [flow for flow in flows if flow.waiting or flow in backlogged])
        self._steps += 1
        if len(by_priority) > 1 and self._steps % AGING_STEPS == 0:
            self._promote_oldest()

    def choose_preempted(self, running: Reversible[T]) -> T:
        """The request to preempt when blocks run out. `running` must come oldest first.

        It has the worst priority, and is the newest request of the tenant with the most slots for its weight.
        """
        return max(reversed(running), key=lambda item: _preemption_rank(self.flow_of(item)))

    def displaceable(self, item: T, spared: Container[T], has_had_turn: Callable[[T], bool]) -> Iterator[T]:
        """The running requests that may be preempted to admit the waiting `item`, in the order in which to do so.

        They have a worse priority, or a tenant that has both more slots and more tokens for its weight. The `spared`
        are left out.
        """
        own = self.flow_of(item)
        for flow in sorted([flow for flow in self._flows.values() if flow.running], key=_preemption_rank, reverse=True):
            if _preemption_rank(flow) <= _preemption_rank(own):
                return
            newest_first = (each for each in reversed(flow.running) if each not in spared)
            if flow.priority > own.priority:
                yield from newest_first
            elif _is_behind(own, flow):
                # If the other tenant could then take the slot straight back, the two take turns with it.
                is_settled = own.slots(1) <= flow.slots(-1) or (not own.running and len(flow.running) > 1)
                yield from newest_first if is_settled else filter(has_had_turn, newest_first)

    def _flow(self, priority: int, tenant: Tenant) -> Flow[T]:
        if (flow := self._flows.get((priority, tenant.id))) is None:
            flow = self._flows[priority, tenant.id] = Flow(priority, tenant, _least_lead(tenant))
        flow.tenant = tenant  # a reload may have changed its weight
        return flow

    def _rank(self, flow: Flow[T]) -> tuple[int, float, int]:
        return flow.priority, flow.lead, self._entries[next(iter(flow.waiting or flow.running))].arrival

    def _level(self, flows: list[Flow[T]], backlogged: list[Flow[T]]) -> None:
        """Advances one priority's virtual time, by taking the same amount off the lead of each of its flows.

        The amount is the least lead of the `backlogged` flows, which want more service, or with none the greatest lead.
        So a tenant owes nothing for tokens that nobody else wanted, and gains only limited credit while it is idle.
        """
        level = min(flow.lead for flow in backlogged) if backlogged else max(flow.lead for flow in flows)
        for flow in flows:
            flow.lead -= max(level, 0)
            if flow.lead <= (least := _least_lead(flow.tenant)):
                flow.lead = least
            if not (flow.waiting or flow.running) and (flow.lead == least or not backlogged):
                del self._flows[flow.priority, flow.tenant.id]

    def _promote_oldest(self) -> None:
        """Moves the oldest request that waits behind a better priority to the front of its tenant's flow at the best.

        The next is promoted only when that one has ended, so a flood at a poor priority takes at most one slot.
        """
        best = min((entry.flow.priority for entry in self._entries.values()), default=0)
        for item in self._entries if self._promoted is None else [self._promoted]:
            entry = self._entries[item]
            is_overdue = item not in entry.flow.running and self._steps - entry.arrival_step >= AGING_STEPS
            if is_overdue and entry.flow.priority > best:
                entry.flow.waiting.remove(item)
                entry.flow, self._promoted = self._flow(best, entry.flow.tenant), item
                entry.flow.waiting.appendleft(item)
                return


def _least_lead(tenant: Tenant) -> float:
    return -MAX_CREDIT_TOKENS / tenant.weight


def _preemption_rank(flow: Flow[T]) -> tuple[int, float]:
    """The greater this is, the sooner a flow gives up a slot."""
    return flow.priority, flow.slots()


def _is_behind(flow: Flow[T], other: Flow[T]) -> bool:
    """Whether a flow has been served fewer tokens for its weight than another, by enough to take a slot from it.

    A flow with no slot and a small lead also counts as behind one that still has credit. Otherwise a new flood would
    make a light tenant wait until the flood had spent all of its credit.
    """
    margin = MARGIN_TOKENS / flow.tenant.weight
    if flow.running:
        return flow.lead + margin <= other.lead
    return flow.lead <= other.lead or (other.lead < 0 and flow.lead <= margin)
