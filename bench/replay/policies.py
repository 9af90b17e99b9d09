"""The policies that a replay compares: Tokenyard's own, and three that never fetch or disaggregate."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId
from ...protocol.routing import Route
from ...router.policy import Decision, Disaggregate, Policy, Survey, least_delay, lowest
from ...router.table import Column, Row
from .settings import PolicyName


class Ledger:
    """Dynamo's kind of record: what each worker has been given, by the router's own count and not by reports."""

    def __init__(self) -> None:
        self.prefill_tokens: Counter[Row] = Counter()  # of the requests that have no token yet
        self.blocks: defaultdict[Row, Counter[BlockHash]] = defaultdict(Counter)  # of those that have not ended
        self._entries: dict[AttemptId, tuple[Route, Decision]] = {}

    def open(self, route: Route, decision: Decision) -> None:
        self._entries[route.attempt] = route, decision
        self.prefill_tokens[decision.worker] += decision.uncached_tokens
        self.blocks[decision.worker].update(route.blocks)

    def end_prefill(self, attempt: AttemptId) -> None:
        if entry := self._entries.get(attempt):
            self.prefill_tokens[entry[1].worker] -= entry[1].uncached_tokens

    def close(self, attempt: AttemptId) -> None:
        if entry := self._entries.pop(attempt, None):
            self.blocks[entry[1].worker] -= Counter(entry[0].blocks)


def round_robin(survey: Survey) -> Decision:
    return _lowest_cost(survey, survey.workers.last_placement)


def least_loaded(survey: Survey) -> Decision:
    return _lowest_cost(survey, survey.workers.requests)


def dynamo(ledger: Ledger, survey: Survey) -> Decision:
    """The lowest prefill blocks + decode blocks, both as they would be with this request."""
    route, rows = survey.route, range(len(survey.workers))
    prefill_tokens = np.array([ledger.prefill_tokens[row] for row in rows]) + route.tokens - survey.cached_tokens
    decode_blocks = [len(held) + sum(b not in held for b in route.blocks) for held in (ledger.blocks[r] for r in rows)]
    decision = _lowest_cost(survey, prefill_tokens / survey.workers.block_size + decode_blocks)
    ledger.open(route, decision)
    return decision


def _lowest_cost(survey: Survey, cost: Column) -> Decision:
    row = lowest(survey.candidates, cost, survey.workers.last_placement)
    return Decision(row, survey.route.tokens - int(survey.cached_tokens[row]))


POLICIES: dict[PolicyName, Callable[[Ledger, Disaggregate], Policy]] = {
    PolicyName.DEFAULT: lambda _, disaggregate: partial(least_delay, disaggregate=disaggregate),
    PolicyName.ROUND_ROBIN: lambda *_: round_robin,
    PolicyName.LEAST_LOADED: lambda *_: least_loaded,
    PolicyName.DYNAMO: lambda ledger, _: partial(dynamo, ledger),
}
