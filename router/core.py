"""The router without its sockets: messages and the time go in, and replies come out. It runs in virtual time too."""

from collections.abc import Iterator

from ..protocol.routing import CacheEvents, Hello, Load, Member, Placement, Resync, Route, WorkerId
from .book import LoadBook
from .index import BlockIndex
from .policy import Candidate, Policy, least_delay
from .roster import Roster


class Router:
    """The roster, the cache index and the load book always know the same workers."""

    def __init__(self, policy: Policy = least_delay) -> None:
        self._policy = policy
        self._roster = Roster()
        self._cache: BlockIndex[WorkerId] = BlockIndex()
        self._book = LoadBook()

    @property
    def fleet_version(self) -> int:
        """Rises whenever a worker joins, leaves or changes its state."""
        return self._roster.version

    def members(self) -> list[Member]:
        return [Member(info, self._book.accounts[worker].reported) for worker, info in self._roster.workers.items()]

    def greet(self, hello: Hello, now_s: float) -> None:
        worker = hello.worker.id
        self._roster.enrol(hello, now_s)
        self._cache.forget(worker)
        self._cache.add(worker, hello.blocks)
        self._book.report(worker, hello.occupancy)

    def update(self, message: CacheEvents | Load, now_s: float) -> Resync | None:
        in_step = self._roster.follow(message, now_s)
        match message:
            case CacheEvents(worker, _, stored, removed) if in_step:
                self._cache.add(worker, stored)
                self._cache.remove(worker, removed)
            case Load(worker) if worker in self._roster.workers:  # true even if events before it were lost
                self._book.settle(message, now_s)
        return None if in_step else self._roster.resync(message.worker, now_s)

    def place(self, route: Route, now_s: float) -> Placement:
        candidates = list(self._candidates(route))
        if not candidates:
            return Placement(route.attempt, None)
        chosen = self._policy(candidates)
        self._book.book(chosen.worker, route, chosen.uncached_tokens, now_s)
        return Placement(route.attempt, chosen.worker)

    def expire(self, now_s: float) -> list[WorkerId]:
        """Forgets the workers that have fallen silent, and returns them."""
        silent = self._roster.expire(now_s)
        for worker in silent:
            self._cache.forget(worker)
            self._book.forget(worker)
        return silent

    def _candidates(self, route: Route) -> Iterator[Candidate]:
        cached, booked = self._cache.match(route.blocks), self._book.match(route.blocks)
        for worker, info in self._roster.workers.items():
            if info.model != route.model or info.state != "ready" or info.card is None or worker in route.avoid:
                continue
            account, block_size = self._book.accounts[worker], info.card.block_size
            cached_tokens = cached.get(worker, 0) * block_size
            coming_tokens = max(booked.get(worker, 0) * block_size - cached_tokens, 0)
            yield Candidate(
                worker=worker,
                requests=account.requests,
                queued_tokens=account.queued_tokens,
                shared_tokens=min(coming_tokens, account.queued_tokens),
                uncached_tokens=route.tokens - cached_tokens - coming_tokens,
                free_tokens=(account.reported.blocks_total - account.reported.blocks_in_use) * block_size,
                last_placement=account.last_placement,
            )
