"""Gathers inputs of like length into batches, whichever requests they come from. It has no tensors or sockets."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.generation import AttemptId, Delta, FinishReason, PoolingInput, PoolingRequest
from ...protocol.routing import TenantLoad
from ..engine.policy import FairPolicy
from ..engine.report import tenant_loads

PADDING_SHARE = 1 / 16
"""The most padding in a batch, as a share of a full step's tokens: about what starting one more step would cost."""


@dataclass(slots=True, eq=False)
class _Group:
    """The unbatched inputs of one tenant at one priority."""

    by_length: dict[int, dict[tuple[AttemptId, int], PoolingInput]] = field(default_factory=dict)  # oldest first
    num_requests: int = 0
    oldest_is_next: bool = False


@dataclass(slots=True, eq=False)
class _Pending:
    """A request that has not been answered yet."""

    request: PoolingRequest
    group: _Group
    unbatched: dict[int, PoolingInput] = field(init=False)  # by index
    tokens: int = field(init=False)  # in the unbatched inputs
    outputs: dict[int, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.unbatched = dict(enumerate(self.request.pooling_inputs))
        self.tokens = sum(len(each.tokens) for each in self.request.pooling_inputs)


class BatchEntry(NamedTuple):
    """One input in a batch."""

    attempt: AttemptId
    input_index: int  # among its request's inputs
    pooling_input: PoolingInput


class Batcher:
    """Builds each batch around an input of the tenant whose turn it is, and fills it from the tenants in their order.

    The first input comes by turns from that tenant's oldest request and from its request with the fewest tokens left.
    So no request starves, and a lone query does not wait for a whole corpus.
    """

    def __init__(self, max_inputs: int, max_step_tokens: int, skips_padding: bool = False) -> None:
        """If the model `skips_padding`, padding costs nothing, so a batch takes in other lengths until it is full."""
        self._max_inputs = max_inputs
        self._max_step_tokens = max_step_tokens
        self._max_padding = max_step_tokens * (1 if skips_padding else PADDING_SHARE)
        self._pending: dict[AttemptId, _Pending] = {}  # oldest first
        self._policy: FairPolicy[_Pending] = FairPolicy()  # a request waits there until it is answered
        self._groups: defaultdict[tuple[int, str], _Group] = defaultdict(_Group)

    def add(self, request: PoolingRequest) -> None:
        group = self._groups[request.priority, request.tenant.id]
        group.num_requests += 1
        self._pending[request.attempt] = pending = _Pending(request, group)
        self._policy.add(pending)
        for index, each in enumerate(request.pooling_inputs):
            group.by_length.setdefault(len(each.tokens), {})[request.attempt, index] = each

    def request(self, attempt: AttemptId) -> PoolingRequest:
        return self._pending[attempt].request

    def cancel(self, attempt: AttemptId) -> None:
        if pending := self._pending.get(attempt):
            for index in list(pending.unbatched):
                self._take(attempt, index)
            self._remove(pending)

    def plan(self) -> list[BatchEntry]:
        """Takes the next batch, which is empty if there is no work. Commit it or cancel its requests before another."""
        if not self._pending:
            return []
        flows = self._policy.flows()
        requests, group = flows[0].waiting, flows[0].waiting[0].group
        group.oldest_is_next = not group.oldest_is_next
        first = requests[0] if group.oldest_is_next else min(requests, key=lambda pending: pending.tokens)
        batch = [self._take(first.request.attempt, next(iter(first.unbatched)))]
        own = longest = tokens = len(batch[0].pooling_input.tokens)
        for each in (first, *(flow.waiting[0] for flow in flows[1:])):
            by_length = each.group.by_length
            for length in sorted(by_length, key=lambda length: abs(length - own)):
                while length in by_length and self._fits(len(batch) + 1, max(longest, length), tokens + length):
                    batch.append(self._take(*next(iter(by_length[length]))))
                    longest, tokens = max(longest, length), tokens + length
        for entry in batch:
            self._policy.charge(self._pending[entry.attempt], len(entry.pooling_input.tokens))
        self._policy.end_step()
        return batch

    def commit(self, batch: list[BatchEntry], outputs: list[bytes]) -> list[Delta]:
        """Records a batch's outputs, and returns the answer of each request that now has all of its own."""
        deltas = []
        for (attempt, index, _), output in zip(batch, outputs, strict=True):
            pending = self._pending[attempt]
            pending.outputs[index] = output
            if len(pending.outputs) == len(pending.request.pooling_inputs):
                whole = b"".join(output for _, output in sorted(pending.outputs.items()))
                deltas.append(Delta(attempt, 0, [], finish=FinishReason.STOP, outputs=whole))
                self._remove(pending)
        return deltas

    def queued_tokens(self) -> dict[AttemptId, int]:
        return {attempt: pending.tokens for attempt, pending in self._pending.items()}

    def tenant_loads(self, queued_tokens: dict[AttemptId, int]) -> list[TenantLoad]:
        return tenant_loads(self._policy, self._pending, queued_tokens)

    def _fits(self, count: int, longest: int, tokens: int) -> bool:
        """Whether a batch of `count` inputs, with `tokens` in all, is within the limits once it is padded."""
        padded = count * longest
        return count <= self._max_inputs and padded <= min(self._max_step_tokens, tokens + self._max_padding)

    def _take(self, attempt: AttemptId, index: int) -> BatchEntry:
        pending = self._pending[attempt]
        length = len((each := pending.unbatched.pop(index)).tokens)
        pending.tokens -= length
        by_length = pending.group.by_length
        del by_length[length][attempt, index]
        if not by_length[length]:
            del by_length[length]
        return BatchEntry(attempt, index, each)

    def _remove(self, pending: _Pending) -> None:
        request = pending.request
        del self._pending[request.attempt]
        self._policy.remove(pending)
        pending.group.num_requests -= 1
        if not pending.group.num_requests:
            del self._groups[request.priority, request.tenant.id]
