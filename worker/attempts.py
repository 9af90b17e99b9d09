"""Which frontend owns each attempt, and how far it has been told. It has no sockets, and the time is passed in."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..protocol.generation import AttemptId, Delta, Generate, Order
from ..protocol.routing import SILENCE_S
from ..protocol.sockets import Peer


@dataclass(slots=True)
class _Held:
    owner: Peer
    position: int


class Attempts:
    def __init__(self) -> None:
        self._held: dict[AttemptId, _Held] = {}
        self._heard_s: dict[Peer, float] = {}

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, attempt: AttemptId) -> bool:
        return attempt in self._held

    def hear(self, peer: Peer, now_s: float) -> None:
        self._heard_s[peer] = now_s

    def add(self, owner: Peer, request: Order) -> None:
        self._held[request.attempt] = _Held(owner, len(request.generated) if isinstance(request, Generate) else 0)

    def remove(self, attempt: AttemptId) -> int:
        """Returns the position that it had reached."""
        return self._held.pop(attempt).position

    def owned_by(self, peer: Peer) -> dict[AttemptId, int]:
        """Its attempts, with their positions."""
        return {attempt: held.position for attempt, held in self._held.items() if held.owner == peer}

    def advance(self, deltas: Iterable[Delta]) -> dict[Peer, list[Delta]]:
        """Sorts deltas by owner. Those of attempts that have been dropped meanwhile are left out."""
        by_owner = defaultdict(list)
        for delta in deltas:
            if held := self._held.get(delta.attempt):
                held.position = delta.position + len(delta.tokens)
                by_owner[held.owner].append(delta)
        return by_owner

    def abandoned(self, now_s: float) -> list[AttemptId]:
        """The attempts of frontends that have fallen silent."""
        self._heard_s = {peer: heard_s for peer, heard_s in self._heard_s.items() if now_s - heard_s < SILENCE_S}
        return [attempt for attempt, held in self._held.items() if held.owner not in self._heard_s]
