"""Records each attempt's frontend and tenant, and how many tokens it has been sent. The time is passed in."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...protocol.generation import AttemptId, Delta, Generate, PackedLogprobs, WorkerRequest
from ...protocol.queue_share import queue_share
from ...protocol.routing import SILENCE_S
from ...protocol.sockets.listener import Peer


@dataclass(slots=True)
class TenantState:
    """What one tenant has on this worker."""

    id: str
    weight: float = 1.0
    num_attempts: int = 0
    sheddable: dict[AttemptId, int] = field(default_factory=dict)  # with their priorities, oldest first

    def first_to_shed(self) -> AttemptId | None:
        """Of the tenant's attempts that can still be turned away, the newest of those with the worst priority."""
        return max(reversed(self.sheddable), key=self.sheddable.__getitem__, default=None)


@dataclass(slots=True)
class AttemptState:
    owner: Peer
    tenant: TenantState
    request_id: str
    position: int  # the number of tokens generated so far
    max_tokens: int
    arrived_s: float
    queued_s: float = 0.0


class Attempts:
    """The attempts that a worker holds, and when it last heard from the frontend of each."""

    def __init__(self) -> None:
        self._held: dict[AttemptId, AttemptState] = {}
        self._tenants: dict[str, TenantState] = {}
        self._heard_s: dict[Peer, float] = {}
        self._total_max_tokens = 0

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, attempt: AttemptId) -> bool:
        return attempt in self._held

    def __getitem__(self, attempt: AttemptId) -> AttemptState:
        return self._held[attempt]

    @property
    def mean_max_tokens(self) -> float:
        return self._total_max_tokens / max(len(self._held), 1)

    def hear(self, peer: Peer, now_s: float) -> None:
        self._heard_s[peer] = now_s

    def add(self, owner: Peer, request: WorkerRequest, now_s: float) -> None:
        position = len(request.generated) if isinstance(request, Generate) else 0
        max_tokens = request.stopping.max_tokens if isinstance(request, Generate) else 0
        self._total_max_tokens += max_tokens
        tenant = self._tenants.setdefault(request.tenant.id, TenantState(request.tenant.id))
        tenant.weight, tenant.num_attempts = request.tenant.weight, tenant.num_attempts + 1
        if request.sheddable:
            tenant.sheddable[request.attempt] = request.priority
        self._held[request.attempt] = AttemptState(owner, tenant, request.request_id, position, max_tokens, now_s)

    def remove(self, attempt: AttemptId) -> AttemptState:
        held = self._held.pop(attempt)
        self._total_max_tokens -= held.max_tokens
        held.tenant.sheddable.pop(attempt, None)
        held.tenant.num_attempts -= 1
        if not held.tenant.num_attempts:
            del self._tenants[held.tenant.id]
        return held

    def choose_shed(self, newcomer: WorkerRequest, room: int) -> AttemptId | None:
        """Which attempt a full queue turns away when another comes, on a worker with `room` for so many.

        If the newcomer's tenant has its share of the room already, that tenant loses an attempt, which may be the
        newcomer. Otherwise the tenant with the most attempts for its weight does. If that one has none to turn away,
        the result is None, and the queue is longer than its limit for a while.
        """
        tenant = newcomer.tenant
        others = [each for each in self._tenants.values() if each.id != tenant.id]
        own = self._tenants.get(tenant.id)
        if own and own.num_attempts >= queue_share(room, tenant.weight, sum(each.weight for each in others)):
            worst = own.first_to_shed()
            return worst if worst is not None and own.sheddable[worst] > newcomer.priority else newcomer.attempt
        return max(others, key=lambda each: each.num_attempts / each.weight).first_to_shed() if others else None

    def begin(self, begun_s: Mapping[AttemptId, float]) -> None:
        """Records how long each of these attempts queued, from the time of its first step. They are no longer shed."""
        for attempt, at_s in begun_s.items():
            if held := self._held.get(attempt):
                held.queued_s = at_s - held.arrived_s
                held.tenant.sheddable.pop(attempt, None)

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
