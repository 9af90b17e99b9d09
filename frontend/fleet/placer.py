"""Finds a worker for each choice. The router decides if it can; otherwise the frontend does, or the choices wait."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from ...protocol.generation import AttemptId
from ...protocol.model import ModelCard
from ...protocol.routing import Placement, Route, WorkerId
from .jobs import Assignment, Choice, Job, WorkerHandle
from .membership import Membership
from .network import Network

ROUTER_TIMEOUT_S = 0.5
WORKER_TIMEOUT_S = 30.0

_INDEX = attrgetter("index")


@dataclass(eq=False, slots=True)
class _Search:
    """A pending placement: siblings that are waiting to be assigned to one worker together."""

    attempt: AttemptId  # the id that the first choice's attempt will have
    job: Job
    choices: list[Choice]
    source: WorkerId | None  # a live worker that has the choices' KV
    began_s: float
    asked_s: float | None = None  # when the router was asked; None while no worker is ready or has room

    @property
    def longest(self) -> Choice:
        """The choice with the most tokens. A worker whose context fits this one fits the others too."""
        return self.choices[0] if len(self.choices) == 1 else max(self.choices, key=attrgetter("tokens"))


class Placer:
    """Keeps the pending searches for workers, and calls `on_assigned` when one succeeds.

    A choice is in at most one search, and a search with no choice left is dropped.
    """

    def __init__(
        self,
        network: Network,
        membership: Membership,
        new_id: Callable[[], AttemptId],
        on_assigned: Callable[[list[Choice], AttemptId, Assignment], None],
    ) -> None:
        self.router_answers = True
        self._network = network
        self._membership = membership
        self._new_id = new_id
        self._on_assigned = on_assigned
        self._searches: dict[AttemptId, _Search] = {}
        self._search_of: dict[Choice, _Search] = {}
        self.gathering: dict[Hashable, _Search] = {}  # the searches that have not begun, so that siblings can join them

    def __contains__(self, choice: Choice) -> bool:
        return choice in self._search_of

    def place(self, choices: Iterable[Choice], now_s: float, source: WorkerId | None = None) -> None:
        """Starts searches for the choices. `source` is a live worker that has their KV."""
        self.gather(choices, now_s, source)
        self.begin_gathered(now_s)

    def gather(self, choices: Iterable[Choice], now_s: float, source: WorkerId | None = None) -> None:
        """Puts the choices in searches, which wait for `begin_gathered`.

        Siblings stay together, so that their prompt goes once to the router and once to a worker. Those that have no
        token yet are a group of their own, since a prefill worker may start them.
        """
        for choice in choices:
            self.withdraw(choice)
            key = choice.job, choice.prompt, not choice.generated, source
            if (search := self.gathering.get(key)) is None or not search.choices:
                search = self.gathering[key] = self._new_search(choice.job, source, now_s)
            search.choices.append(choice)
            self._search_of[choice] = search

    def begin_gathered(self, now_s: float) -> None:
        """Starts the searches that `gather` has built up."""
        searches, self.gathering = self.gathering, {}
        for search in searches.values():
            if search.choices:
                search.choices.sort(key=_INDEX)  # only a message's first choice can ask for the prompt's logprobs
                if search.job.observer:
                    search.job.observer.searching(search.choices)
                self._seek_worker(search, now_s)

    def withdraw(self, choice: Choice) -> None:
        """Takes a choice out of its search, if it is in one."""
        if (search := self._search_of.pop(choice, None)) is not None:
            search.choices.remove(choice)
            if not search.choices:
                del self._searches[search.attempt]

    def on_placement(self, placement: Placement) -> None:
        """Applies the router's answer. If that names no usable worker, the frontend chooses one itself."""
        if (search := self._searches.get(placement.attempt)) is None:
            return
        handle = None if placement.worker is None else self._membership.handles.get(placement.worker)
        if handle is not None and handle.id == search.source and search.choices[0].attempt is not None:
            search.asked_s = None  # the choice stays on its draining worker until the next retry
            self._halve(search)
        elif handle is not None and handle.ready and search.longest.fits(handle.card):
            fetch_from = self._membership.blocks_address(placement.fetch_from)
            offer_to = self._membership.blocks_address(placement.likely_decoder)
            self._assign(search, Assignment(handle, fetch_from, placement.prefill_only, offer_to), by_router=True)
        else:
            self._place_locally(search)

    def retry(self, now_s: float) -> None:
        """Retries the searches that were waiting for a worker, or for a router that has not answered."""
        for search in list(self._searches.values()):
            if search.asked_s is not None and now_s - search.asked_s >= ROUTER_TIMEOUT_S:
                self.router_answers = False
            if search.asked_s is None or not self.router_answers:
                self._seek_worker(search, now_s)

    def overdue(self, now_s: float) -> list[Choice]:
        """The choices that have waited too long for a worker that fits them."""
        return [
            choice
            for search in self._searches.values()
            if search.asked_s is None and now_s - search.began_s >= WORKER_TIMEOUT_S
            for choice in search.choices
            if choice.attempt is None  # a choice that is still on a draining worker can finish there
        ]

    def _new_search(self, job: Job, source: WorkerId | None, began_s: float) -> _Search:
        search = _Search(self._new_id(), job, [], source, began_s)
        self._searches[search.attempt] = search
        return search

    def _halve(self, search: _Search) -> None:
        """Splits a search in two when no worker has room for all its choices, since one may have room for half."""
        if half := len(search.choices) // 2:
            other = self._new_search(search.job, search.source, search.began_s)
            search.choices, other.choices = search.choices[:-half], search.choices[-half:]
            self._search_of |= dict.fromkeys(other.choices, other)

    def _seek_worker(self, search: _Search, now_s: float) -> None:
        """Asks the router for a worker or, if the router is down or no worker is ready, chooses locally."""
        if self.router_answers and (cards := self._membership.cards_for(search.longest)):
            search.asked_s = now_s
            self._network.to_router(self._route(search, cards))
        else:
            self._place_locally(search)

    def _place_locally(self, search: _Search) -> None:
        """Chooses without the router: the worker with the fewest attempts, and a prefill worker only if need be.

        If there is no worker, the search keeps waiting.
        """
        search.asked_s = None
        longest = search.longest
        handles = self._membership.ready_for(longest)
        if longest.generated and longest.attempt and longest.attempt.assignment.handle.info.role != "prefill":
            handles = [handle for handle in handles if handle.info.role != "prefill"]  # it can finish where it is
        if handles := handles or self._draining_fallbacks(longest):
            handle = min(handles, key=lambda handle: (handle.info.role == "prefill", len(handle.attempts)))
            source = None if search.source == handle.id else search.source
            self._assign(search, Assignment(handle, self._membership.blocks_address(source)))

    def _draining_fallbacks(self, choice: Choice) -> list[WorkerHandle]:
        """The draining workers of the job's model identity, for choices that have no worker at all.

        They are the last resort, since no other worker of that identity may ever come.
        """
        if choice.attempt is not None:
            return []
        alive = self._membership.alive(choice.job.model)
        return [handle for handle in alive if handle.card.identity == choice.job.identity and choice.fits(handle.card)]

    def _assign(self, search: _Search, assignment: Assignment, by_router: bool = False) -> None:
        if search.job.observer:
            search.job.observer.assigned(search.choices, assignment, by_router)
        del self._searches[search.attempt]
        for choice in search.choices:
            del self._search_of[choice]
        self._on_assigned(search.choices, search.attempt, assignment)

    def _route(self, search: _Search, cards: list[ModelCard]) -> Route:
        """The question to the router for a search, with the block hashes for each kind of KV among `cards`."""
        first, adapter = search.longest, search.job.adapter
        by_key = {card.kv_key: card for card in cards}
        return Route(
            attempt=search.attempt,
            model=search.job.model,
            tokens=first.tokens,
            blocks={key: first.blocks(card) for key, card in by_key.items()},
            choices=len(search.choices),
            avoid=self._membership.dead(),
            source=search.source,
            resuming=bool(first.generated),
            may_stay=bool(first.generated) and first.attempt is not None,
            request_id=first.job.request_id,
            context_tokens=first.context_tokens,
            tenant=first.request.tenant,
            adapter=adapter.id if adapter else None,
            adapter_rank=adapter.rank if adapter else 0,
        )
