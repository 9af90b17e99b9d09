"""Which workers are alive, and whether the router has seen every event of theirs."""

from dataclasses import dataclass

from ..protocol.routing import HEARTBEAT_S, SILENCE_S, CacheEvents, Hello, Load, Resync, WorkerId, WorkerInfo


@dataclass(slots=True)
class _EventStream:
    """When a worker was last heard from, and how far the router has followed its cache events."""

    heard_s: float
    event_number: int | None = None  # of the last `CacheEvents` taken; None before a `Hello`
    next_resync_s: float = 0.0


class WorkerRegistry:
    """The live workers. It expires the silent ones, and detects gaps in each worker's numbered cache events."""

    def __init__(self) -> None:
        self.workers: dict[WorkerId, WorkerInfo] = {}
        self.version = 0  # rises with each change to `workers`
        self._streams: dict[WorkerId, _EventStream] = {}  # also of those that have yet to say `Hello`

    def register(self, hello: Hello, now_s: float) -> None:
        self._streams[hello.worker.id] = _EventStream(now_s, hello.event_number)
        if self.workers.get(hello.worker.id) != hello.worker:
            self.workers[hello.worker.id] = hello.worker
            self.version += 1

    def observe(self, message: CacheEvents | Load, now_s: float) -> bool:
        """Records that a worker is alive. Returns False if some of its cache events were missed before `message`."""
        stream = self._streams.setdefault(message.worker, _EventStream(now_s))
        stream.heard_s = now_s
        match message:
            case CacheEvents(number=after):
                before = after - 1
            case Load(event_number=after):
                before = after
        if stream.event_number != before:
            return False
        stream.event_number = after
        return True

    def resync(self, worker: WorkerId, now_s: float) -> Resync | None:
        """A `Resync` for a worker, at most once a heartbeat: every message is out of sequence until its `Hello`."""
        stream = self._streams[worker]
        if now_s < stream.next_resync_s:
            return None
        stream.next_resync_s = now_s + HEARTBEAT_S
        return Resync()

    def expire(self, now_s: float) -> list[WorkerInfo]:
        """Removes the workers that have fallen silent, and returns them."""
        self._streams = {
            worker: stream for worker, stream in self._streams.items() if now_s - stream.heard_s < SILENCE_S
        }
        silent = [worker for worker in self.workers.values() if worker.id not in self._streams]
        for worker in silent:
            del self.workers[worker.id]
            self.version += 1
        return silent
