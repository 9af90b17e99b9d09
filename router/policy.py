"""Decides where a request runs, where it fetches from, and whether a prefill worker starts it. It is all pure."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from msgspec import Struct, structs

from ..protocol.routing import Disaggregate, Route
from .load_tracker import KVFetch
from .table import Column, Mask, Row, WorkerTable, greatest, least, some

FLOOR_TOKENS = 256
"""The least that a prompt counts for. Decoding costs something too, or a cached prefix would draw any crowd."""

UNTRIED_LINK = 2
"""Until a worker has fetched, it is taken to fetch this many times as fast as it prefills, so that it gets to try."""


class RoutingContext(Struct, frozen=True):
    """The fleet as one request sees it."""

    route: Route
    workers: WorkerTable
    candidates: Mask  # ready, of its model and keys, and not to be avoided; there is at least one
    source: Row | None  # the worker that is handing it on, if that one answers fetches
    cached_tokens: Column  # how much of it each worker has
    expected_tokens: Column  # the same, once each has computed the prompts in its queue
    hot_tokens: Column  # a prefix so much in demand that more workers should have it


class Decision(Struct, frozen=True):
    worker: Row
    uncached_tokens: int  # what the request adds to that worker's queue, be it computed or fetched
    loan: KVFetch | None = None
    prefill_only: bool = False


Policy: TypeAlias = Callable[[RoutingContext], Decision]


def least_delay(survey: RoutingContext, disaggregate: Disaggregate = "auto") -> Decision:
    """The best worker of the decode pool, unless the best of the prefill pool should make the first token."""
    workers, candidates, offers = survey.workers, survey.candidates, _Offers(survey)
    if survey.source is not None and some(heirs := candidates & workers.like(survey.source)):
        candidates = heirs
    decoders, prefillers = candidates & ~workers.prefills, candidates & workers.prefills
    if not some(decoders):
        return offers.best(prefillers)
    local = offers.best(decoders)
    if disaggregate == "never" or survey.route.resuming or not some(prefillers):
        return local
    # A handover is never refused, so a request that the decode pool has no place for has to meet its refusal now.
    prefillers &= workers.lends & workers.like(local.worker) & ~workers.full
    if workers.full[local.worker] or not some(prefillers):
        return local
    remote = structs.replace(offers.best(prefillers), prefill_only=True)
    if disaggregate == "always":
        return remote
    handover_s = _fetch_s(workers, survey.route.tokens - survey.expected_tokens, remote.worker)[local.worker]
    return remote if offers.delay_s(remote.worker) + handover_s < offers.delay_s(local.worker) else local


def lowest(among: Mask, *keys: Column) -> Row:
    """The row with the lowest first key. Each later key breaks the ties that are left."""
    (rows,) = among.nonzero()
    for key in keys:
        if len(rows) == 1:
            break
        values = key[rows]
        rows = rows[values == least(values)]
    return int(rows[0])


class _Offers:
    """What the request would cost on each worker, in the tokens that the worker could prefill in that time."""

    def __init__(self, survey: RoutingContext) -> None:
        self._workers = workers = survey.workers
        self._uncached = survey.route.tokens - survey.expected_tokens
        self._peer, self._fetches, self._fetched, self._fetching = _plan_fetches(survey)
        longest = greatest(survey.cached_tokens[survey.candidates])
        self._computed = self._uncached - self._fetched
        # The part of a queue that is the request's own prefix is no work of others, so it is set apart. Waiting for it
        # costs something only where another worker has that part already.
        coming = np.minimum(survey.expected_tokens - survey.cached_tokens, workers.queued_tokens)
        self._ahead = workers.queued_tokens - coming
        self._needless_wait = np.minimum(longest - survey.cached_tokens, coming)
        # A copy of a hot prefix is paid for by the requests to come, so it does not count against this one.
        self._own = np.minimum(self._fetching + self._computed, survey.route.tokens - survey.hot_tokens)

    def best(self, among: Mask) -> Decision:
        """The lowest (tokens until its next token) x (requests + 1), among the workers with room if there are any."""
        workers = self._workers
        for preferred in (~workers.full, workers.queued_tokens + self._uncached <= workers.free_tokens):
            if some(narrowed := among & preferred):
                among = narrowed
        tokens = self._ahead + self._own
        cost = np.maximum(tokens, FLOOR_TOKENS) * (workers.requests + 1) + self._needless_wait
        # Under the floor, even one cached block breaks a tie. Workers that are still level take turns.
        row = lowest(among, cost, tokens, self._uncached, workers.last_placement)
        loan = KVFetch(self._peer, int(self._fetched[row])) if self._peer is not None and self._fetches[row] else None
        return Decision(row, int(self._uncached[row]), loan)

    def delay_s(self, row: Row) -> float:
        """The request's wait for its first token, plus the time that its prefill takes from each of the others."""
        workers = self._workers
        tokens = self._ahead[row] + self._fetching[row] + self._computed[row] * (workers.requests[row] + 1)
        return float(tokens / workers.prefill_tokens_per_s[row])


def _plan_fetches(survey: RoutingContext) -> tuple[Row | None, Mask, Column, Column]:
    """The peer; which workers would fetch from it; how many tokens; and how many they could prefill meanwhile."""
    workers, peer = survey.workers, survey.source
    if peer is None:
        if not some(lenders := survey.candidates & workers.lends & (survey.cached_tokens > 0)):
            nothing = np.zeros(len(workers))
            return None, nothing.astype(bool), nothing, nothing
        peer = lowest(lenders, -survey.cached_tokens, workers.lent_tokens, workers.queued_tokens, workers.requests)
    lacking = np.maximum(survey.cached_tokens[peer] - survey.expected_tokens, 0)
    fetching = _fetch_s(workers, lacking, peer) * workers.prefill_tokens_per_s
    # KV that is handed on is always taken: a long recompute would stall every stream on the worker that receives it.
    fetches = workers.like(peer) & ((fetching < lacking) | (peer == survey.source))
    fetches[peer] = False
    return peer, fetches, lacking * fetches, np.fmin(fetching, lacking) * fetches


def _fetch_s(workers: WorkerTable, tokens: Column, peer: Row) -> Column:
    """A fetch shares the peer's link with those under way, and each end of it waits for a step to finish."""
    rates, under_way = workers.fetch_tokens_per_s, workers.lent_tokens[peer]
    if not under_way:  # a peer gets one trial at a time, as its link may prove to be very slow
        rates = np.where(np.isnan(rates), UNTRIED_LINK * workers.prefill_tokens_per_s, rates)
    moving_s: Column = (tokens + under_way) / rates
    return moving_s + workers.decode_step_s + float(workers.decode_step_s[peer])
