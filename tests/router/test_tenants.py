"""Placing a request by the wait that its own tenant would have."""

from collections import Counter

from msgspec.structs import replace

from tests.router.messages import CARD, hello, load, route
from tokenyard.protocol.generation import Tenant
from tokenyard.protocol.routing import SILENCE_S, TenantLoad
from tokenyard.router.core import Router

GREEDY, OTHER = Tenant("greedy"), Tenant("other")
SLOTS, MAX_WAITING = 4, 100


def router_with(cached=(), **held):
    """Each worker holds so many requests of each tenant. The first has the `cached` prompt."""
    router = Router()
    for number, (worker, counts) in enumerate(held.items()):
        message = hello(worker, () if number else cached, card=replace(CARD, max_num_seqs=SLOTS))
        router.register(replace(message, worker=replace(message.worker, max_waiting=MAX_WAITING)), 0)
        total = sum(counts.values())
        report = load(worker, running=SLOTS, waiting=total - SLOTS, queued_tokens=100 * total)
        router.update(replace(report, tenants=[TenantLoad(each, n, 100 * n) for each, n in counts.items()]), 0)
    return router


def placed(router, tenant, count):
    prompts = {attempt: [attempt] * 100 for attempt in range(count)}
    return Counter(router.place(route(each, prompt, tenant=tenant), 0).worker for each, prompt in prompts.items())


def test_a_tenant_spreads_over_the_workers_however_unevenly_another_has_filled_them():
    held = {"a": {GREEDY: 90}, "b": {GREEDY: 30}}
    assert placed(router_with(**held), OTHER, 20) == {"a": 10, "b": 10}
    assert placed(router_with(**held), GREEDY, 20) == {"b": 20}


def test_a_queue_that_another_tenant_has_filled_keeps_nobody_from_their_cache():
    prompt = list(range(4000))
    router = router_with(prompt, a={GREEDY: 1200}, b={GREEDY: 4})
    workers = [router.place(route(n, prompt, tenant=each), 0).worker for n, each in enumerate([OTHER, GREEDY])]
    assert workers == ["a", "b"]


def test_a_tenant_is_sent_where_it_would_not_be_refused():
    third = Tenant("third", 10)
    router = router_with(a={OTHER: 20, third: 100}, b={OTHER: 40, GREEDY: 100})
    assert placed(router, OTHER, 1) == {"b": 1}


def test_the_counts_go_with_their_requests_and_their_workers():
    router = router_with(a={GREEDY: 10}, b={OTHER: 10})
    placed(router, Tenant("lost"), 2)
    router.update(load("a"), SILENCE_S + 1)
    router.expire(SILENCE_S + 1)
    assert not router._tracker.tenants._parts
