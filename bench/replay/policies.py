"""The policies that a replay compares: Tokenyard's own, and three that never fetch or disaggregate."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId
from ...protocol.routing import Disaggregate, Route
from ...router.policy import Decision, Policy, RoutingContext, least_delay, lowest
from ...router.table import Column, Row
from .settings import PolicyName


class _Entry(NamedTuple):
    worker: Row
    prefill_tokens: int
    blocks: list[BlockHash]


class DynamoLoad:
    """Each worker's load as Dynamo's router counts it: from its own placements, and not from workers' reports."""

    def __init__(self) -> None:
        self.prefill_tokens: Counter[Row] = Counter()  # of the requests that have no token yet
        self.blocks: defaultdict[Row, Counter[BlockHash]] = defaultdict(Counter)  # of those that have not ended
        self._entries: dict[AttemptId, _Entry] = {}

    def open(self, route: Route, decision: Decision) -> None:
        (blocks,) = route.blocks.values()  # a replay's workers are all alike
        self._entries[route.attempt] = _Entry(decision.worker, decision.uncached_tokens, blocks)
        self.prefill_tokens[decision.worker] += decision.uncached_tokens
        self.blocks[decision.worker].update(blocks)

    def end_prefill(self, attempt: AttemptId) -> None:
        if entry := self._entries.get(attempt):
            self.prefill_tokens[entry.worker] -= entry.prefill_tokens

    def close(self, attempt: AttemptId) -> None:
        if entry := self._entries.pop(attempt, None):
            self.blocks[entry.worker] -= Counter(entry.blocks)

    def blocks_with(self, worker: Row, blocks: set[BlockHash]) -> int:
        """How many distinct blocks a worker's unfinished requests would have, with `blocks` added."""
        held = self.blocks[worker].keys()
        return len(held) + len(blocks) - len(held & blocks)


def round_robin(context: RoutingContext) -> Decision:
    return _lowest_cost(context, context.workers.last_placement)


def least_loaded(context: RoutingContext) -> Decision:
    return _lowest_cost(context, context.workers.requests)


def dynamo(load: DynamoLoad, context: RoutingContext) -> Decision:
    """Dynamo's policy: the worker with the fewest prefill blocks + decode blocks, this request's included."""
    (chain,) = context.route.blocks.values()
    route, blocks, rows = context.route, set(chain), range(len(context.workers))
    prefill_tokens = np.array([load.prefill_tokens[row] for row in rows]) + route.tokens - _held_tokens(context)
    decode_blocks = [load.blocks_with(row, blocks) for row in rows]
    decision = _lowest_cost(context, prefill_tokens / context.workers.block_size + decode_blocks)
    load.open(route, decision)
    return decision


def _lowest_cost(context: RoutingContext, cost: Column) -> Decision:
    row = lowest(context.candidates, cost, context.workers.last_placement)
    return Decision(row, context.route.tokens - int(_held_tokens(context)[row]))


def _held_tokens(context: RoutingContext) -> Column:
    """How many of the request's tokens each worker has, in its pool or in any tier."""
    return reduce(np.maximum, context.tier_tokens.values(), context.cached_tokens)


POLICIES: dict[PolicyName, Callable[[DynamoLoad, Disaggregate], Policy]] = {
    PolicyName.DEFAULT: lambda _, disaggregate: partial(least_delay, disaggregate=disaggregate),
    PolicyName.ROUND_ROBIN: lambda *_: round_robin,
    PolicyName.LEAST_LOADED: lambda *_: least_loaded,
    PolicyName.DYNAMO: lambda load, _: partial(dynamo, load),
}
