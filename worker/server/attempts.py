"""Records which frontend owns each attempt, and how many tokens it has been sent. The time is passed in."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from ...protocol.generation import AttemptId, Delta, Generate, PackedLogprobs, WorkerRequest
from ...protocol.routing import SILENCE_S
from ...protocol.sockets.listener import Peer


@dataclass(slots=True)
class AttemptState:
    owner: Peer
    request_id: str
    position: int  # the number of tokens generated so far
    arrived_s: float
    queued_s: float = 0.0


class Attempts:
    """The attempts that a worker holds, and when it last heard from the frontend of each."""

    def __init__(self) -> None:
        self._held: dict[AttemptId, AttemptState] = {}
        self._heard_s: dict[Peer, float] = {}

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, attempt: AttemptId) -> bool:
        return attempt in self._held

    def hear(self, peer: Peer, now_s: float) -> None:
        self._heard_s[peer] = now_s

    def add(self, owner: Peer, request: WorkerRequest, now_s: float) -> None:
        position = len(request.generated) if isinstance(request, Generate) else 0
        self._held[request.attempt] = AttemptState(owner, request.request_id, position, now_s)

    def remove(self, attempt: AttemptId) -> AttemptState:
        return self._held.pop(attempt)

    def begin(self, begun_s: Mapping[AttemptId, float]) -> None:
        """Records how long each of these attempts queued, from the time of its first step."""
        for attempt, at_s in begun_s.items():
            if held := self._held.get(attempt):
                held.queued_s = at_s - held.arrived_s

    def owned_by(self, peer: Peer) -> dict[AttemptId, int]:
        """A frontend's attempts, with their positions."""
        return {attempt: held.position for attempt, held in self._held.items() if held.owner == peer}

    def advance(self, deltas: Iterable[Delta]) -> dict[Peer, list[Delta]]:
        """Updates the positions, and groups the deltas by frontend. Those of dropped attempts are left out."""
        by_owner = defaultdict(list)
        for delta in deltas:
            if held := self._held.get(delta.attempt):
                held.position = delta.position + len(delta.tokens)
                if delta.prompt is not None:
                    logprobs = delta.prompt.logprobs and PackedLogprobs.of(delta.prompt.logprobs)
                    delta = replace(delta, prompt=replace(delta.prompt, logprobs=logprobs, queued_s=held.queued_s))
                by_owner[held.owner].append(delta)
        return by_owner

    def abandoned(self, now_s: float) -> list[AttemptId]:
        """The attempts of frontends that have fallen silent."""
        self._heard_s = {peer: heard_s for peer, heard_s in self._heard_s.items() if now_s - heard_s < SILENCE_S}
        return [attempt for attempt, held in self._held.items() if held.owner not in self._heard_s]
