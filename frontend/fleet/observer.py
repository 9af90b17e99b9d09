"""Lets a tracer follow a job through the fleet."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from ...protocol.generation import Delta

if TYPE_CHECKING:
    from .jobs import Assignment, Attempt, Cause, Choice


class JobObserver(Protocol):
    """Callbacks that the dispatcher makes as one job's choices are placed, run and moved."""

    def searching(self, choices: Sequence["Choice"]) -> None:
        """The search for a worker for these choices has begun."""

    def assigned(self, choices: Sequence["Choice"], assignment: "Assignment", by_router: bool) -> None:
        """A worker has been chosen for them, by the router or else by this frontend."""

    def launched(self, attempt: "Attempt") -> None:
        """The attempt is being sent to its worker."""

    def advanced(self, attempt: "Attempt", delta: Delta) -> None:
        """The attempt's next delta has arrived."""

    def left(self, choice: "Choice", cause: "Cause") -> None:
        """The choice's latest attempt is given up, and another will follow."""


current_observer: ContextVar[JobObserver | None] = ContextVar("current_observer", default=None)
"""The observer for the jobs that the running HTTP request starts."""
