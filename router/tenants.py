"""Counts each tenant's load on each worker, so that a request is placed by the wait that its own tenant would have."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..protocol.queue_share import queue_share
from ..protocol.routing import Route, TenantLoad
from .table import Column, Mask, Row, WorkerTable


class Queues(NamedTuple):
    """What each worker's load means to one request, given that workers serve tenants by fair share."""

    requests: Column  # the requests that it would run beside or wait behind
    tokens: Column  # the prompt tokens that would be computed before its own prompt is done
    full: Mask  # the workers that would refuse it


class _Part(NamedTuple):
    """One tenant's part of one worker's load."""

    requests: int
    tokens: int
    weight: float


class TenantCounts:
    """Each tenant's requests and queued tokens on each worker.

    This is soft state: a worker's counts are replaced at each of its reports, and a tenant with no requests is
    forgotten.
    """

    def __init__(self, table: WorkerTable) -> None:
        self._table = table
        self._parts: defaultdict[str, dict[Row, _Part]] = defaultdict(dict)  # by tenant id
        self._tenants_at: dict[Row, list[str]] = {}

    def set_loads(self, row: Row, loads: Iterable[TenantLoad]) -> None:
        """Replaces a worker's counts with the sums of `loads`, in which a tenant may be named several times."""
        for tenant in self._tenants_at.pop(row, ()):
            del self._parts[tenant][row]
            if not self._parts[tenant]:
                del self._parts[tenant]
        parts: dict[str, _Part] = {}
        for load in loads:
            requests, tokens, _ = parts.get(load.tenant.id, (0, 0, 0))
            parts[load.tenant.id] = _Part(requests + load.requests, tokens + load.queued_tokens, load.tenant.weight)
        for tenant, part in parts.items():
            self._parts[tenant][row] = part
        self._tenants_at[row] = list(parts)
        self._table.tenants_weight[row] = sum(part.weight for part in parts.values())

    def queues_for(self, route: Route) -> Queues:
        """Each worker's load, as it would affect this request.

        A request waits behind all of its own tenant's work. Under fair sharing, it waits behind the other tenants' work
        only up to that amount, scaled by their weight over its own.
        """
        table, tenant = self._table, route.tenant
        if not tenant.id:
            return Queues(table.requests, table.queued_tokens, table.full)
        own = np.zeros((len(table), len(_Part._fields)))
        if parts := self._parts.get(tenant.id):
            own[list(parts)] = list(parts.values())
        requests, tokens, weight = own.T
        others_weight = np.maximum(table.tenants_weight - weight, 0)
        running = table.requests + np.minimum(table.free_slots, 0)
        return Queues(
            np.minimum(table.requests, running + requests),
            np.minimum(table.queued_tokens, tokens + (tokens + route.tokens) * others_weight / tenant.weight),
            table.full & (requests >= queue_share(table.room, tenant.weight, others_weight)),
        )
