"""Gathers passages of like length into batches, whichever orders they come from. It has no tensors or sockets."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.generation import AttemptId, Delta, FinishReason, PoolingInput, PoolingRequest

PADDING_SHARE = 1 / 16
"""Of a full step, the most that any step spends on padding: about what starting one more step would cost."""


@dataclass(slots=True, eq=False)
class _Order:
    request: PoolingRequest
    left: dict[int, PoolingInput] = field(init=False)  # by index
    tokens: int = field(init=False)  # in those
    outputs: dict[int, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.left = dict(enumerate(self.request.pooling_inputs))
        self.tokens = sum(len(pooling_input.tokens) for pooling_input in self.request.pooling_inputs)


class Entry(NamedTuple):
    attempt: AttemptId
    place: int  # among its order's passages
    pooling_input: PoolingInput


class Batcher:
    """A batch is built around a passage of the oldest order or, every other time, of the smallest.

    So no order starves, and a lone query does not wait for a whole corpus.
    """

    def __init__(self, max_passages: int, max_step_tokens: int, skips_padding: bool = False) -> None:
        """If the model `skips_padding`, a batch takes in other lengths until it is full."""
        self._max_passages = max_passages
        self._max_step_tokens = max_step_tokens
        self._max_padding = max_step_tokens * (1 if skips_padding else PADDING_SHARE)
        self._orders: dict[AttemptId, _Order] = {}  # oldest first
        self._by_length: defaultdict[int, dict[tuple[AttemptId, int], PoolingInput]] = defaultdict(dict)  # oldest first
        self._oldest_leads = False

    def add(self, request: PoolingRequest) -> None:
        self._orders[request.attempt] = _Order(request)
        for place, pooling_input in enumerate(request.pooling_inputs):
            self._by_length[len(pooling_input.tokens)][request.attempt, place] = pooling_input

    def request(self, attempt: AttemptId) -> PoolingRequest:
        return self._orders[attempt].request

    def cancel(self, attempt: AttemptId) -> None:
        if order := self._orders.get(attempt):
            for place in list(order.left):
                self._take(attempt, place)
            del self._orders[attempt]

    def plan(self) -> list[Entry]:
        """The next batch, which has to be committed before anything else is done. Empty if there is no work."""
        if not self._orders:
            return []
        self._oldest_leads = not self._oldest_leads
        orders = self._orders.values()
        leader = next(iter(orders)) if self._oldest_leads else min(orders, key=lambda order: order.tokens)
        batch = [self._take(leader.request.attempt, next(iter(leader.left)))]
        own = longest = tokens = len(batch[0].pooling_input.tokens)
        for length in sorted(self._by_length, key=lambda length: abs(length - own)):
            while length in self._by_length and self._fits(len(batch) + 1, max(longest, length), tokens + length):
                batch.append(self._take(*next(iter(self._by_length[length]))))
                longest, tokens = max(longest, length), tokens + length
        return batch

    def commit(self, batch: list[Entry], outputs: list[bytes]) -> list[Delta]:
        deltas = []
        for (attempt, place, _), output in zip(batch, outputs, strict=True):
            order = self._orders[attempt]
            order.outputs[place] = output
            if len(order.outputs) == len(order.request.pooling_inputs):
                whole = b"".join(output for _, output in sorted(order.outputs.items()))
                deltas.append(Delta(attempt, 0, [], finish=FinishReason.STOP, outputs=whole))
                del self._orders[attempt]
        return deltas

    def queued_tokens(self) -> dict[AttemptId, int]:
        return {attempt: order.tokens for attempt, order in self._orders.items()}

    def _fits(self, pooling_inputs: int, longest: int, tokens: int) -> bool:
        padded = pooling_inputs * longest
        return pooling_inputs <= self._max_passages and padded <= min(self._max_step_tokens, tokens + self._max_padding)

    def _take(self, attempt: AttemptId, place: int) -> Entry:
        order = self._orders[attempt]
        length = len((pooling_input := order.left.pop(place)).tokens)
        order.tokens -= length
        del self._by_length[length][attempt, place]
        if not self._by_length[length]:
            del self._by_length[length]
        return Entry(attempt, place, pooling_input)
