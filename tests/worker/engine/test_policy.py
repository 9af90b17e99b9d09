"""The policy by itself, on a worker that is nothing but slots."""

from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.worker.requests import request
from tokenyard.protocol.generation import Generate, Tenant
from tokenyard.worker.engine.policy import AGING_STEPS, MAX_CREDIT_TOKENS, FairPolicy

TURN = 16
_weights = st.sampled_from([0.5, 1, 2, 3])
_tenants = st.lists(_weights, min_size=1, max_size=4).map(lambda ws: [Tenant(f"t{n}", w) for n, w in enumerate(ws)])


@dataclass(eq=False)
class Job:
    request: Generate
    prompt: int
    left: int
    turn: int = 0


class Slots:
    """Starts what the policy says, and gives each running job a token a step."""

    def __init__(self, size):
        self.size, self.policy = size, FairPolicy()
        self.running, self.started, self.ended, self.served, self.held = [], [], [], Counter(), Counter()

    def add(self, tenant, length, prompt=0, priority=0):
        self.policy.add(job := Job(request([1], tenant=tenant, priority=priority), prompt, length))
        self.held[tenant] += 1
        return job

    def step(self):
        started = []
        while any(self._start(flow.waiting[0], started) for flow in self.policy.flows() if flow.waiting):
            pass
        assert len(self.running) == self.size or not self.policy, "a slot was withheld"
        self.policy.end_step()
        for job in list(self.running):
            job.left, job.turn = job.left - 1, job.turn + 1
            self.served[job.request.tenant] += 1
            if not job.left:
                self.policy.remove(job)
                self.running.remove(job)
                self.ended.append(job)
                self.held[job.request.tenant] -= 1

    def _start(self, job, started):
        if len(self.running) == self.size:
            if not (loser := next(self.policy.displaceable(job, started, lambda each: each.turn >= TURN), None)):
                return False
            assert loser.request.tenant != job.request.tenant or loser.request.priority != job.request.priority
            self.policy.requeue(loser)
            self.running.remove(loser)
        self.policy.start(job)
        self.policy.charge(job, job.prompt)
        self.served[job.request.tenant] += job.prompt
        job.prompt = job.turn = 0
        for jobs in (started, self.started, self.running):
            jobs.append(job)
        return True


@settings(max_examples=40)
@given(st.integers(1, 6), _tenants, st.randoms(use_true_random=True))
def test_every_request_ends_no_slot_is_withheld_and_nothing_is_left_behind(size, tenants, rng):
    slots, jobs = Slots(size), []
    for _ in range(100):
        if rng.random() < 0.4:
            jobs.append(
                slots.add(rng.choice(tenants), rng.randint(1, 40), rng.randrange(500), rng.choice([0, 0, 1, -5]))
            )
        slots.step()
    for _ in range(sum(job.left for job in jobs) + 1):
        slots.step()
    assert Counter(slots.ended) == Counter(jobs)
    assert (len(slots.policy), slots.policy._flows, slots.policy._entries) == (0, {}, {})


@settings(max_examples=20)
@given(st.integers(1, 4), st.lists(st.integers(1, 20), max_size=20))
def test_one_tenant_is_served_in_order_of_arrival(size, lengths):
    slots = Slots(size)
    jobs = [slots.add(Tenant(), length, prompt=length) for length in lengths]
    while slots.policy:
        slots.step()
    assert slots.started == jobs


@settings(max_examples=15)
@given(st.sampled_from([2, 5, 16]), _tenants, st.randoms(use_true_random=True))
def test_greedy_tenants_get_tokens_by_their_weights_whatever_their_requests_look_like(size, tenants, rng):
    slots, shapes = Slots(size), {each: (rng.choice([5, 40, 300]), rng.choice([0, 30, 200])) for each in tenants}

    def run(tokens):
        slots.served.clear()
        while slots.served.total() < tokens:
            for tenant, (length, prompt) in shapes.items():
                while slots.held[tenant] < 2 * size:
                    slots.add(tenant, rng.randint(1, 2 * length), prompt)
            slots.step()

    run(5 * MAX_CREDIT_TOKENS)
    run(30_000 if size > 2 else 15_000)
    for tenant in tenants:
        share = tenant.weight / sum(each.weight for each in tenants)
        assert slots.served[tenant] / slots.served.total() == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize("trickle", [False, True], ids=["idle", "one stream"])
def test_a_share_that_was_not_used_is_not_saved_up(trickle):
    slots, busy, quiet = Slots(8), Tenant("busy"), Tenant("quiet")
    for tenant in [busy] * 3000 + [quiet] * trickle:
        slots.add(tenant, 10 if tenant is busy else 2000)
    for _ in range(2000):
        slots.step()
    for _ in range(1000):
        slots.add(quiet, 10)
    slots.served.clear()
    for _ in range(1000):
        slots.step()
    assert slots.served[quiet] - slots.served[busy] == pytest.approx(MAX_CREDIT_TOKENS, abs=200)


@settings(max_examples=30)
@given(st.integers(2, 8), _weights, _weights, st.integers(MAX_CREDIT_TOKENS, 2 * MAX_CREDIT_TOKENS))
def test_a_newcomer_starts_in_the_next_step_however_long_the_queue(size, weight, greedy_weight, tokens):
    slots = Slots(size)
    for _ in range(50):
        slots.add(Tenant("greedy", greedy_weight), 10_000)
    while slots.served.total() < tokens:
        slots.step()
    newcomer = slots.add(Tenant("light", weight), 5)
    slots.step()
    assert newcomer in slots.running


def test_a_better_priority_takes_every_slot_but_one_which_goes_to_those_that_have_waited():
    slots, tenant = Slots(4), Tenant()
    poor = [slots.add(tenant, 50, priority=2**62) for _ in range(6)]
    slots.step()
    for step in range(14 * AGING_STEPS):
        while slots.held[tenant] < 20:
            slots.add(tenant, 10)
        slots.step()
        assert sum(job in poor for job in slots.running) <= (step >= AGING_STEPS)
    assert [job for job in slots.ended if job in poor] == poor
