"""Which workers are alive, and whether the router has seen every event of theirs."""

from dataclasses import dataclass

from ..protocol.routing import HEARTBEAT_S, SILENCE_S, CacheEvents, Hello, Load, Resync, WorkerId, WorkerInfo


@dataclass(slots=True)
class _Feed:
    heard_s: float
    event_number: int | None = None  # of the last `CacheEvents` taken; None before a `Hello`
    next_resync_s: float = 0.0


class WorkerRegistry:
    def __init__(self) -> None:
        self.workers: dict[WorkerId, WorkerInfo] = {}
        self.version = 0  # rises with each change to `workers`
        self._feeds: dict[WorkerId, _Feed] = {}  # also of those that have yet to say `Hello`

    def enrol(self, hello: Hello, now_s: float) -> None:
        self._feeds[hello.worker.id] = _Feed(now_s, hello.event_number)
        if self.workers.get(hello.worker.id) != hello.worker:
            self.workers[hello.worker.id] = hello.worker
            self.version += 1

    def follow(self, message: CacheEvents | Load, now_s: float) -> bool:
        """Notes a sign of life, and says whether the message follows on from the worker's last event."""
        feed = self._feeds.setdefault(message.worker, _Feed(now_s))
        feed.heard_s = now_s
        match message:
            case CacheEvents(number=after):
                before = after - 1
            case Load(event_number=after):
                before = after
        if feed.event_number != before:
            return False
        feed.event_number = after
        return True

    def resync(self, worker: WorkerId, now_s: float) -> Resync | None:
        """A request for a snapshot, unless one has just been made: every message is out of step until it comes."""
        feed = self._feeds[worker]
        if now_s < feed.next_resync_s:
            return None
        feed.next_resync_s = now_s + HEARTBEAT_S
        return Resync()

    def expire(self, now_s: float) -> list[WorkerInfo]:
        """Strikes off the workers that have fallen silent, and returns them."""
        self._feeds = {worker: feed for worker, feed in self._feeds.items() if now_s - feed.heard_s < SILENCE_S}
        silent = [worker for worker in self.workers.values() if worker.id not in self._feeds]
        for worker in silent:
            del self.workers[worker.id]
            self.version += 1
        return silent
