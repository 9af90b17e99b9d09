"""Lets a tracer follow a job through the fleet."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from ...protocol.generation import Delta

if TYPE_CHECKING:
    from .jobs import Assignment, Attempt, Cause, Choice


class JobObserver(Protocol):
    """Is told of each step in the life of one job's choices, as it happens."""

    def searching(self, choices: Sequence["Choice"]) -> None:
        """A search begins for one worker for these choices."""

    def assigned(self, choices: Sequence["Choice"], assignment: "Assignment", by_router: bool) -> None:
        """The search has found one."""

    def launched(self, attempt: "Attempt") -> None: ...

    def advanced(self, attempt: "Attempt", delta: Delta) -> None: ...

    def left(self, choice: "Choice", cause: "Cause") -> None:
        """The choice's latest attempt is given up, and another will follow."""


current_observer: ContextVar[JobObserver | None] = ContextVar("current_observer", default=None)
"""The observer for the jobs that the running HTTP request starts."""
