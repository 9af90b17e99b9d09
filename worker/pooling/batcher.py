"""Gathers inputs of like length into batches, whichever requests they come from. It has no tensors or sockets."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.generation import AttemptId, Delta, FinishReason, PoolingInput, PoolingRequest

PADDING_SHARE = 1 / 16
"""The most padding in a batch, as a share of a full step's tokens: about what starting one more step would cost."""


@dataclass(slots=True, eq=False)
class _Pending:
    """A request that has not been answered yet."""

    request: PoolingRequest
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
    """Builds each batch around an input of the oldest request or, every other time, of the one with fewest tokens left.

    So no request starves, and a lone query does not wait for a whole corpus.
    """

    def __init__(self, max_inputs: int, max_step_tokens: int, skips_padding: bool = False) -> None:
        """If the model `skips_padding`, padding costs nothing, so a batch takes in other lengths until it is full."""
        self._max_inputs = max_inputs
        self._max_step_tokens = max_step_tokens
        self._max_padding = max_step_tokens * (1 if skips_padding else PADDING_SHARE)
        self._pending: dict[AttemptId, _Pending] = {}  # oldest first
        self._by_length: defaultdict[int, dict[tuple[AttemptId, int], PoolingInput]] = defaultdict(dict)  # oldest first
        self._oldest_is_next = False

    def add(self, request: PoolingRequest) -> None:
        self._pending[request.attempt] = _Pending(request)
        for index, each in enumerate(request.pooling_inputs):
            self._by_length[len(each.tokens)][request.attempt, index] = each

    def request(self, attempt: AttemptId) -> PoolingRequest:
        return self._pending[attempt].request

    def cancel(self, attempt: AttemptId) -> None:
        if pending := self._pending.get(attempt):
            for index in list(pending.unbatched):
                self._take(attempt, index)
            del self._pending[attempt]

    def plan(self) -> list[BatchEntry]:
        """Takes the next batch, which has to be committed before any other call. It is empty if there is no work."""
        if not self._pending:
            return []
        self._oldest_is_next = not self._oldest_is_next
        requests = self._pending.values()
        first = next(iter(requests)) if self._oldest_is_next else min(requests, key=lambda pending: pending.tokens)
        batch = [self._take(first.request.attempt, next(iter(first.unbatched)))]
        own = longest = tokens = len(batch[0].pooling_input.tokens)
        for length in sorted(self._by_length, key=lambda length: abs(length - own)):
            while length in self._by_length and self._fits(len(batch) + 1, max(longest, length), tokens + length):
                batch.append(self._take(*next(iter(self._by_length[length]))))
                longest, tokens = max(longest, length), tokens + length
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
                del self._pending[attempt]
        return deltas

    def queued_tokens(self) -> dict[AttemptId, int]:
        return {attempt: pending.tokens for attempt, pending in self._pending.items()}

    def _fits(self, count: int, longest: int, tokens: int) -> bool:
        """Whether a batch of `count` inputs, with `tokens` in all, is within the limits once it is padded."""
        padded = count * longest
        return count <= self._max_inputs and padded <= min(self._max_step_tokens, tokens + self._max_padding)

    def _take(self, attempt: AttemptId, index: int) -> BatchEntry:
        pending = self._pending[attempt]
        length = len((each := pending.unbatched.pop(index)).tokens)
        pending.tokens -= length
        del self._by_length[length][attempt, index]
        if not self._by_length[length]:
            del self._by_length[length]
        return BatchEntry(attempt, index, each)
