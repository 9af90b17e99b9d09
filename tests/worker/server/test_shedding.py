"""Whom a real worker turns away when its queue is full."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.waiting import until
from tests.worker.requests import request
from tests.worker.server.probe import ENDLESS, PROMPT
from tokenyard.protocol.generation import Accepted, Deltas, Ping, Refused, Sibling, Tenant
from tokenyard.protocol.routing import Load
from tokenyard.worker.engine.perf_stats import PerfStats
from tokenyard.worker.runner.simulated_timing import Timing
from tokenyard.worker.server.attempts import Attempts

pytestmark = pytest.mark.anyio

GREEDY, LIGHT = Tenant("greedy"), Tenant("light")


async def test_a_request_of_many_choices_gets_only_its_own_tenant_refused(start):
    probe = await start(kind="simulated", max_num_seqs=2, max_waiting=4)
    siblings = [Sibling(choice, choice, []) for choice in range(1, 100)]
    await probe.ask(request(PROMPT, ENDLESS, tenant=GREEDY, siblings=siblings), Deltas)
    assert (await probe.ask(request(PROMPT, tenant=GREEDY), Refused)).retry_after_s is not None
    await probe.generate(request(PROMPT, 3, tenant=LIGHT))
    await until(lambda: [(each.tenant, each.requests) for each in probe.all(Load)[-1].tenants] == [(GREEDY, 100)])
    assert len(probe.all(Refused)) == 1
    probe.frontend.send(Ping([]))


async def test_a_full_queue_sheds_the_newest_that_the_heaviest_tenant_can_still_be_refused(start):
    probe = await start(kind="simulated", max_num_seqs=1, max_waiting=3)
    await probe.ask(request(PROMPT, ENDLESS, tenant=GREEDY, sheddable=True), Deltas)
    await until(lambda: probe.occupancy.running == 1 and not probe.occupancy.waiting)
    queued = [request(PROMPT, ENDLESS, tenant=GREEDY, sheddable=sheddable) for sheddable in (True, True, False)]
    for each in (*queued, request(PROMPT, ENDLESS, tenant=LIGHT, priority=1)):
        await probe.ask(each, Accepted)
    [refused] = probe.all(Refused)
    assert refused.attempt == queued[1].attempt and refused.retry_after_s is not None
    probe.frontend.send(Ping([]))


async def test_the_wait_for_short_answers_is_not_judged_by_earlier_long_ones(start, monkeypatch):
    monkeypatch.setattr(Timing, "step_s", lambda *_: 0)
    monkeypatch.setattr(PerfStats, "record", lambda stats, *_: stats.decode_step_s.add(1))
    probe = await start(kind="simulated", max_num_seqs=1, max_waiting=1)
    await probe.generate(request(PROMPT, 500))
    await probe.emptied()
    siblings = [Sibling(choice, choice, []) for choice in range(1, 1000)]
    probe.frontend.send(request(PROMPT, 5, siblings=siblings))
    refused = await probe.ask(request(PROMPT), Refused)
    assert 0 < refused.retry_after_s <= 1000 * 5  # each waiting choice takes five steps of a second
    probe.frontend.send(Ping([]))


def test_a_tenant_at_its_share_makes_room_for_its_own_better_priority():
    attempts = Attempts()
    attempts.add(b"peer", poor := request([1], priority=5, sheddable=True), 0)
    equal, better = request([1], priority=5), request([1])
    assert [attempts.choose_shed(each, room=1) for each in (equal, better)] == [equal.attempt, poor.attempt]


@settings(max_examples=30)
@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=5), st.booleans(), st.randoms(use_true_random=True))
def test_each_tenant_gets_its_share_of_a_full_queue_which_stays_bounded(weights, sheddable, rng):
    attempts, room, held = Attempts(), 30, {}
    tenants = [Tenant(str(number), weight) for number, weight in enumerate(weights)]
    for tenant in [each for each in tenants for _ in range(50)] + rng.choices(tenants, k=100):
        newcomer = request([1], tenant=tenant, sheddable=sheddable)
        shed = attempts.choose_shed(newcomer, room) if len(attempts) >= room else None
        attempts.add(b"peer", newcomer, 0)
        held[newcomer.attempt] = tenant
        if shed is not None:
            attempts.remove(shed)
            del held[shed]
    for tenant in tenants:
        assert list(held.values()).count(tenant) >= room * tenant.weight / sum(weights) - 2
    assert len(attempts) <= (room if sheddable else (room + 1) * len(tenants))
