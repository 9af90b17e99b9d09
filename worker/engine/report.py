"""What the engine's thread tells the server's thread after each step."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TypeAlias

from msgspec import Struct

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId, Delta
from ...protocol.routing import Occupancy, TenantLoad
from .policy import FairPolicy, T
from .transfers import KVLoadRequest, WrittenPrefix

OnStart: TypeAlias = Callable[["Report"], object]
"""Is given a report with no deltas before a step that starts new work, since that may take seconds."""


class Report(Struct, frozen=True):
    """What one turn of the loop changed."""

    deltas: list[Delta]
    arrived: list[AttemptId]
    prefilling: list[AttemptId]
    occupancy: Occupancy
    loads: list[KVLoadRequest] = []
    stored: list[BlockHash] = []
    removed: list[BlockHash] = []
    begun_s: dict[AttemptId, float] = {}  # when the first step of each was launched, by `time.monotonic`
    saves: list[WrittenPrefix] = []
    tenants: list[TenantLoad] = []


def tenant_loads(
    policy: FairPolicy[T], items: Mapping[AttemptId, T], queued_tokens: Mapping[AttemptId, int]
) -> list[TenantLoad]:
    """Each tenant's part of an engine's load. A fleet with no keys has nothing to tell apart, so it reports none."""
    if not (flows := [flow for flow in policy.flows() if flow.tenant.id]):
        return []
    requests, tokens = Counter[str](), Counter[str]()
    for flow in flows:
        requests[flow.tenant.id] += len(flow.waiting) + len(flow.running)
    for attempt, count in queued_tokens.items():
        tokens[items[attempt].request.tenant.id] += count
    tenants = {flow.tenant.id: flow.tenant for flow in flows}
    return [TenantLoad(tenants[each], requests[each], tokens[each]) for each in sorted(tenants)]
