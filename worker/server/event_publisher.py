"""Tells the router of a worker's state, load and cache."""

from msgspec import structs

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId
from ...protocol.routing import CacheEvents, Hello, Load, Occupancy, Rates, Resync, WorkerInfo
from ...protocol.sockets.dialer import Dialer
from ..engine.report import Report


class EventPublisher:
    """Sends load and cache events. It keeps its own copy of the cached hashes, so a snapshot waits for no step."""

    def __init__(self, router_address: str, info: WorkerInfo) -> None:
        self._info = info
        self._occupancy = Occupancy()
        self._prefilling: list[AttemptId] = []
        self._rates = Rates()
        self._blocks: set[BlockHash] = set()
        self._unpublished: dict[BlockHash, bool] = {}  # whether each is cached now
        self._event_number = 0
        self._router: Dialer[Resync] = Dialer(router_address, Resync, lambda _: self.send_snapshot())
        self.send_snapshot()

    def send_snapshot(self, **changes: object) -> None:
        """Sends a snapshot, after any changes to the worker's `WorkerInfo`."""
        self._info = structs.replace(self._info, **changes)
        self._router.send(Hello(self._info, self._occupancy, list(self._blocks), self._event_number))

    def publish(self, report: Report, rates: Rates) -> None:
        """Sends an update if the queues have changed. Blocks that decoding fills wait for the next update."""
        self._blocks.update(report.stored)
        self._blocks.difference_update(report.removed)
        self._unpublished |= dict.fromkeys(report.stored, True) | dict.fromkeys(report.removed, False)
        changed = _queues(report.occupancy) != _queues(self._occupancy) or report.prefilling != self._prefilling
        self._occupancy, self._prefilling, self._rates = report.occupancy, report.prefilling, rates
        if changed or report.arrived:
            self._send_load(report.arrived)

    def send_heartbeat(self) -> None:
        self._send_load(arrived=[])

    def close(self) -> None:
        self._router.close()

    def _send_load(self, arrived: list[AttemptId]) -> None:
        if changes := self._unpublished:
            self._unpublished = {}
            self._event_number += 1
            stored, removed = ([block for block in changes if changes[block] is cached] for cached in (True, False))
            self._router.post(CacheEvents(self._info.id, self._event_number, stored, removed))
        load = Load(self._info.id, self._occupancy, self._event_number, arrived, self._prefilling, self._rates)
        self._router.send(load)


def _queues(occupancy: Occupancy) -> tuple[int, int, int]:
    return occupancy.running, occupancy.waiting, occupancy.queued_tokens
