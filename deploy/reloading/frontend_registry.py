"""Tracks the statuses that frontends report for reloads. It has no I/O, and the time is passed in."""

from collections import defaultdict
from collections.abc import Container

from ...protocol.adapter import AdapterId
from ...protocol.reloading import FrontendStatus, RevisionId, Version
from ...protocol.routing import SILENCE_S


class FrontendRegistry:
    """The live frontends and their latest statuses. A silent one is dropped, and catches up if it comes back."""

    def __init__(self) -> None:
        self._statuses: dict[str, FrontendStatus] = {}
        self._heard_s: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._statuses)

    def record(self, status: FrontendStatus, now_s: float) -> None:
        self._statuses[status.name], self._heard_s[status.name] = status, now_s

    def expire(self, now_s: float) -> None:
        for name in [name for name, heard_s in self._heard_s.items() if now_s - heard_s >= SILENCE_S]:
            del self._statuses[name], self._heard_s[name]

    def all_checked(self, revision: RevisionId) -> bool:
        return all(status.checked == revision for status in self._statuses.values())

    def all_applied(self, revision: RevisionId) -> bool:
        return all(status.applied == revision for status in self._statuses.values())

    def all_serve(self, adapter_revisions: Container[str]) -> bool:
        return all(status.adapter_revision in adapter_revisions for status in self._statuses.values())

    def adapters_in_use(self) -> set[AdapterId]:
        return {adapter for status in self._statuses.values() for adapter in status.adapters_in_use}

    def objection(self, revision: RevisionId) -> str | None:
        """Why some frontends cannot apply a revision, or None if all can. Unless all agree, each one is named."""
        names = defaultdict(list)
        for status in self._statuses.values():
            names[status.objection if status.checked == revision else None].append(status.name)
        if len(names) == 1:
            return next(iter(names))
        return " ".join(f"Frontend {', '.join(names[reason])}: {reason}" for reason in names if reason) or None

    def lacking(self, model: str) -> int:
        """How many frontends have no such model in their configs."""
        return sum(model not in status.models for status in self._statuses.values())

    @property
    def switching(self) -> set[str]:
        """The models whose newest version some frontend does not use yet."""
        return {model for status in self._statuses.values() for model in status.switching}

    @property
    def needed(self) -> set[Version]:
        """The superseded versions that some frontend may still need workers for."""
        return {version for status in self._statuses.values() for version in status.needed}
