"""Tells the router of a worker's state, load and cache."""

from collections import defaultdict
from collections.abc import Collection

from msgspec import structs

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId
from ...protocol.routing import (
    CacheEvents,
    Hello,
    Load,
    Occupancy,
    Rates,
    Resync,
    TenantLoad,
    Tier,
    TierUse,
    WorkerInfo,
)
from ...protocol.sockets.dialer import Dialer
from ..engine.report import Report


class EventPublisher:
    """Sends load and cache events. It keeps its own copy of the cached hashes, so a snapshot waits for no step."""

    def __init__(self, router_address: str, info: WorkerInfo) -> None:
        self._info = info
        self._occupancy = Occupancy()
        self._prefilling: list[AttemptId] = []
        self._rates = Rates()
        self._tenants: list[TenantLoad] = []
        self.tier_use: tuple[TierUse, ...] = ()  # for the next update or heartbeat
        self._blocks: defaultdict[Tier | None, set[BlockHash]] = defaultdict(set)  # None stands for the pool
        self._unpublished: defaultdict[Tier | None, dict[BlockHash, bool]] = defaultdict(dict)  # True if held now
        self._event_number = 0
        self._router: Dialer[Resync] = Dialer(router_address, Resync, lambda _: self.send_snapshot())
        self.send_snapshot()

    def send_snapshot(self, **changes: object) -> None:
        """Sends a snapshot, after any changes to the worker's `WorkerInfo`."""
        self._info = structs.replace(self._info, **changes)
        tiers = {tier: list(blocks) for tier, blocks in self._blocks.items() if tier}
        self._router.send(Hello(self._info, self._with_tiers(), list(self._blocks[None]), self._event_number, tiers))

    def record_blocks(self, tier: Tier | None, stored: Collection[BlockHash], removed: Collection[BlockHash]) -> None:
        """Notes a change to a tier, or with None to the pool. It goes out with the next update or heartbeat."""
        if stored or removed:
            self._blocks[tier].update(stored)
            self._blocks[tier].difference_update(removed)
            self._unpublished[tier] |= dict.fromkeys(stored, True) | dict.fromkeys(removed, False)

    def publish(self, report: Report, rates: Rates) -> None:
        """Sends an update if the queues have changed. Blocks that decoding fills wait for the next update."""
        self.record_blocks(None, report.stored, report.removed)
        changed = _queues(report.occupancy) != _queues(self._occupancy) or report.prefilling != self._prefilling
        self._occupancy, self._prefilling, self._rates = report.occupancy, report.prefilling, rates
        self._tenants = report.tenants
        if changed or report.arrived:
            self._send_load(report.arrived)

    def send_heartbeat(self) -> None:
        self._send_load(arrived=[])

    def close(self) -> None:
        self._router.close()

    def _with_tiers(self) -> Occupancy:
        return structs.replace(self._occupancy, tiers=self.tier_use) if self.tier_use else self._occupancy

    def _send_load(self, arrived: list[AttemptId]) -> None:
        for tier, changes in self._unpublished.items():
            self._event_number += 1
            stored, removed = ([block for block in changes if changes[block] is cached] for cached in (True, False))
            self._router.post(CacheEvents(self._info.id, self._event_number, stored, removed, tier))
        self._unpublished.clear()
        load = Load(self._info.id, self._with_tiers(), self._event_number, arrived, self._prefilling, self._rates)
        self._router.send(structs.replace(load, tenants=self._tenants))


def _queues(occupancy: Occupancy) -> tuple[object, ...]:
    """Fetched blocks count too, so that the router knows of those fetched early when it places their handover."""
    return occupancy.running, occupancy.waiting, occupancy.queued_tokens, occupancy.blocks_fetched, occupancy.adapters
