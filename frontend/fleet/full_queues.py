"""Remembers for a moment whose requests the workers' queues keep refusing, so that the frontend can refuse them itself.

A refusal by a worker costs the router and that worker nearly as much as an admission. A flood of them takes time from
the requests that are being served, above all on a machine whose cores also run the model.
"""

from collections.abc import Hashable

from ...protocol.generation import Refused
from .jobs import Job

MAX_REFUSALS = 4
"""After this many refusals between two ticks of the dispatcher, each one stands for like requests until the next."""

MIN_BACKLOG_S = 0.5
"""A refusal counts only if the queue holds at least this much work, so that it will not run dry before that tick."""


class FullQueues:
    """The refusals since the last `clear`, by model, adapter, tenant and priority."""

    def __init__(self) -> None:
        self._count = 0
        self._latest: dict[Hashable, Refused] = {}

    def record(self, job: Job, refused: Refused) -> None:
        if refused.retry_after_s is not None and refused.retry_after_s >= MIN_BACKLOG_S:
            self._count += 1
            self._latest[_kind(job)] = refused

    def refusal(self, job: Job) -> Refused | None:
        """The refusal that a new job can be given without asking a worker, if there is one."""
        return self._latest.get(_kind(job)) if self._count >= MAX_REFUSALS else None

    def clear(self) -> None:
        self._count = 0
        self._latest.clear()


def _kind(job: Job) -> Hashable:
    request = job.choices[0].request
    return job.model, job.adapter and job.adapter.id, request.tenant.id, request.priority
