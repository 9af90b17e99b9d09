"""Pure functions that decide where a request runs, where it fetches from, and whether a prefill worker starts it."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from msgspec import Struct, structs

from ..protocol.routing import Disaggregate, Route, Tier
from .load_tracker import KVFetch
from .table import Column, Mask, Row, WorkerTable, count_true, greatest, least
from .tenants import Queues

FLOOR_TOKENS = 256
"""The fewest tokens that a prompt counts for.

Without a floor, a cached prefix would attract any number of requests, though decoding costs time too.
"""

ADAPTER_TOKENS = FLOOR_TOKENS
"""The cost, in tokens, of loading an adapter and perhaps evicting another.

At this value, a short request stays with a worker that has its adapter until that one is twice as busy as another.
"""

STALL_FACTOR = 2
"""On a busy worker, a fetch is chosen even if it takes up to this many times as long as the prefill.

A prefill would stall the worker's other requests, and a fetch does not.
"""

UNTRIED_LINK_SPEEDUP = 2
"""A link or a tier with no measured rate is assumed to be this many times as fast as prefill, so that it is tried."""


class RoutingContext(Struct, frozen=True):
    """A policy's input: one request, the workers' table, and how much of the request each worker has cached."""

    route: Route
    workers: WorkerTable
    queues: Queues  # each worker's load, as it affects this request's tenant
    candidates: Mask  # ready, of its model and keys, and not to be avoided; there is at least one
    source: Row | None  # the worker that is handing the request on, if it serves KV
    cached_tokens: Column  # how many of the request's tokens each worker has cached
    expected_tokens: Column  # the same, once each has computed the prompts in its queue
    hot_tokens: Column  # the length of the request's prefix if that is hot (see demand.py), and otherwise 0
    tier_tokens: dict[Tier, Column]  # like `cached_tokens`, counting this tier and the quicker ones too
    state_tokens: float = 0  # every load and fetch also moves a recurrent state as large as this many tokens' KV
    has_adapter: Mask | None = None  # the workers that have the request's adapter, if it names one


class Decision(Struct, frozen=True):
    """A policy's output: the worker for a request, the KV that it should fetch, and whether it only prefills."""

    worker: Row
    uncached_tokens: int  # what the request adds to that worker's queue, whether computed, loaded or fetched
    fetch: KVFetch | None = None
    prefill_only: bool = False
    likely_decoder: Row | None = None
    moving_tokens: int = 0  # the `uncached_tokens` that are to be loaded or fetched


Policy: TypeAlias = Callable[[RoutingContext], Decision]


def least_delay(context: RoutingContext, disaggregate: Disaggregate = "auto") -> Decision:
    """The default policy: the best decode worker, unless the best prefill worker should make the first token."""
    workers, candidates, costs = context.workers, context.candidates, _Costs(context)
    if context.source is not None and count_true(compatible := candidates & workers.kv_compatible(context.source)):
        candidates = compatible
    decoders, prefillers = candidates & ~workers.is_prefill, candidates & workers.is_prefill
    if not count_true(decoders):
        return costs.best(prefillers)
    if context.source is not None and count_true(in_reach := decoders & workers.can_fetch_from(context.source)):
        decoders = in_reach
    local = costs.best(decoders)
    if disaggregate == "never" or context.route.resuming or not count_true(prefillers):
        return local
    # A worker never refuses a handover. So if the decode worker is full, the request goes straight to it, for a 429.
    prefillers &= workers.sources_for(local.worker) & ~context.queues.full
    if context.queues.full[local.worker] or not count_true(prefillers):
        return local
    remote = structs.replace(costs.best(prefillers), prefill_only=True, likely_decoder=local.worker)
    if disaggregate == "always":
        return remote
    moved = context.route.tokens - context.expected_tokens + context.state_tokens
    handover_s = _fetch_s(workers, moved, remote.worker)[local.worker]
    return remote if costs.delay_s(remote.worker) + handover_s < costs.delay_s(local.worker) else local


def lowest(among: Mask, *keys: Column) -> Row:
    """The row, of those in the mask `among`, with the lowest first key. Each later key breaks the remaining ties."""
    (rows,) = among.nonzero()
    for key in keys:
        if len(rows) == 1:
            break
        values = key[rows]
        rows = rows[values == least(values)]
    return int(rows[0])


class _Costs:
    """What a request would cost on each worker, counted in the tokens that the worker could prefill in that time."""

    def __init__(self, context: RoutingContext) -> None:
        self._workers = workers = context.workers
        self._state_tokens = context.state_tokens
        self._queues = queues = context.queues
        self._has_adapter = context.has_adapter
        self._uncached = context.route.tokens - context.expected_tokens
        self._has_room = workers.queued_tokens + self._uncached <= workers.free_tokens
        held, loading = _plan_loads(context)
        self._peer, self._fetches, self._fetched, fetching = _plan_fetches(context, held)
        longest = greatest(context.cached_tokens[context.candidates])
        self._computed = context.route.tokens - held - self._fetched
        # A worker's queue may include part of this request's own prefix. Those tokens are not work ahead of it.
        # Waiting for them is a cost only if another worker has them cached already.
        queued_prefix = np.minimum(context.expected_tokens - context.cached_tokens, queues.tokens)
        ahead = np.maximum(queues.tokens - workers.moving_tokens - queued_prefix, 0)
        if context.tier_tokens:
            # If its KV fits, a request that loads from a tier skips the queue, and waits about one step.
            skips_queue = (loading > 0) & self._has_room
            ahead = np.where(skips_queue, np.minimum(ahead, workers.max_step_tokens + self._computed), ahead)
        self._wait = np.maximum(ahead, loading + fetching)  # KV moves while the worker computes its queue
        self._needless_wait = np.minimum(longest - context.cached_tokens, queued_prefix)
        # Copying a hot prefix benefits later requests, so its cost does not count against this request.
        self._to_first_token = np.minimum(
            self._wait + self._computed, ahead + context.route.tokens - context.hot_tokens
        )

    def best(self, among: Mask) -> Decision:
        """Picks the worker with the lowest (tokens until first token) x (requests + 1), preferring those with room."""
        workers, tokens = self._workers, self._to_first_token
        preferences, counted = [~self._queues.full, self._has_room], np.maximum(tokens, FLOOR_TOKENS)
        if self._has_adapter is not None:
            preferences.append(self._has_adapter | (workers.free_adapter_slots > 0))
            load = ADAPTER_TOKENS * ~self._has_adapter
            counted, tokens = counted + load, tokens + load
        for preferred in preferences:
            if count_true(narrowed := among & preferred):
                among = narrowed
        cost = counted * (self._queues.requests + 1) + self._needless_wait
        # Ties go to fewer tokens (which FLOOR_TOKENS hides), then to more cached, then to the least recently used.
        row = lowest(among, cost, tokens, self._uncached, workers.last_placement)
        moved = int(self._fetched[row] and self._fetched[row] + self._state_tokens)
        fetch = KVFetch(self._peer, moved) if self._peer is not None and self._fetches[row] else None
        uncached = int(self._uncached[row])
        return Decision(row, uncached, fetch, moving_tokens=uncached - int(self._computed[row]))

    def delay_s(self, row: Row) -> float:
        """The request's wait for its first token on a worker, plus the delay that its prefill causes others there."""
        workers = self._workers
        tokens = self._wait[row] + self._computed[row] * (self._queues.requests[row] + 1)
        return float(workers.prefill_fixed_s[row] + tokens / workers.prefill_tokens_per_s[row])


def _plan_loads(context: RoutingContext) -> tuple[Column, Column]:
    """Works out what each worker would load from its tiers. It stops at one that is slower than its prefill.

    Returns, for each worker: how many of the request's tokens it would then hold, and how many tokens it could prefill
    in the time that the loads take.
    """
    workers, held = context.workers, context.expected_tokens
    loading = state_loading = np.zeros(len(workers))
    pays = context.candidates
    for tier, tokens in context.tier_tokens.items():
        speedup = workers.tier_tokens_per_s[tier] / workers.prefill_tokens_per_s
        speedup[np.isnan(speedup)] = UNTRIED_LINK_SPEEDUP
        further = np.maximum(tokens - held, 0)
        pays = pays & ((speedup > 1) | (further == 0))
        loaded = further * pays
        held, loading = held + loaded, loading + loaded / speedup
        if context.state_tokens:  # only the last snapshot is loaded
            state_loading = np.where(loaded > 0, context.state_tokens / speedup, state_loading)
    if not context.state_tokens:
        return held, loading
    pays = loading + state_loading < held - context.expected_tokens
    return np.where(pays, held, context.expected_tokens), (loading + state_loading) * pays


def _plan_fetches(context: RoutingContext, held: Column) -> tuple[Row | None, Mask, Column, Column]:
    """Picks the peer from which a request's KV would be fetched, beyond the tokens that each worker has `held`.

    Returns that peer and, for each worker: whether it would fetch, how many tokens it would fetch, and how many tokens
    it could prefill in the same time.
    """
    workers, peer = context.workers, context.source
    # A peer can send what is in its pool or its tiers, but not what it has yet to compute.
    fetchable = np.where(held > context.expected_tokens, held, context.cached_tokens)
    if peer is None:
        if not count_true(holders := context.candidates & workers.serves_kv & (fetchable > 0)):
            nothing = np.zeros(len(workers))
            return None, nothing.astype(bool), nothing, nothing
        peer = lowest(holders, -fetchable, workers.outgoing_tokens, workers.queued_tokens, workers.requests)
    lacking = np.maximum(fetchable[peer] - held, 0)
    fetching = _fetch_s(workers, lacking + context.state_tokens, peer) * workers.prefill_tokens_per_s
    pays = fetching < lacking * np.where(workers.requests, STALL_FACTOR, 1)
    # KV that is handed on is always taken: a long recompute would stall every stream on the worker that receives it.
    fetches = workers.can_fetch_from(peer) & (pays | (peer == context.source))
    fetches[peer] = False
    return peer, fetches, lacking * fetches, np.where(pays, fetching, lacking) * fetches


def _fetch_s(workers: WorkerTable, tokens: Column, peer: Row) -> Column:
    """Estimates how long each worker would take to fetch `tokens` from `peer`.

    A fetch shares the peer's link with the fetches under way, and waits for a step of the reader's before and after.
    Every block is taken to move, which overestimates the time for a prefix that is longer than a model's window.
    """
    rates, under_way = workers.fetch_tokens_per_s, workers.outgoing_tokens[peer]
    if not under_way:  # only one fetch at a time tries an unmeasured link, which may prove to be very slow
        rates = np.where(np.isnan(rates), UNTRIED_LINK_SPEEDUP * workers.prefill_tokens_per_s, rates)
    moving_s: Column = (tokens + under_way) / rates
    return moving_s + 2 * workers.decode_step_s
