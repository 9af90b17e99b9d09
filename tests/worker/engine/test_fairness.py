"""Tenants, priorities and short prompts on a whole engine, whose runner checks every block that it reads."""

import pytest

from tests.worker.engine.ledger import VOCAB_SIZE, continuation, ledger_engine
from tests.worker.requests import random_prompt, request, tokens_of
from tokenyard.protocol.generation import Tenant
from tokenyard.protocol.routing import TenantLoad
from tokenyard.worker.engine.admission import TURN_TOKENS
from tokenyard.worker.engine.policy import MAX_CREDIT_TOKENS, FairPolicy
from tokenyard.worker.engine.prefill import MAX_BLOCKED_FLOWS

GREEDY, LIGHT = Tenant("greedy"), Tenant("light")


def asking(length, max_tokens, seed, **fields):
    return request(random_prompt(length, seed, VOCAB_SIZE), max_tokens, **fields)


def steps_until_answered(engine, generate, seen=None):
    engine.add(generate)
    for steps, deltas in enumerate(iter(engine.step, None), 1):
        if seen is not None:
            seen += deltas
        if any(delta.attempt == generate.attempt for delta in deltas):
            return steps
    raise AssertionError("it was never answered")


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("limits", [{"sequences": 3}, {"blocks": 34}], ids=["no slot", "no blocks"])
@pytest.mark.parametrize("claim", [{"tenant": LIGHT}, {"tenant": GREEDY, "priority": -1}], ids=["tenant", "priority"])
def test_a_newcomer_preempts_a_flood_whose_streams_keep_their_tokens(lookahead, limits, claim):
    engine, _ = ledger_engine(lookahead=lookahead, **limits)
    flood, seen = [asking(30, 12, seed, tenant=GREEDY) for seed in range(8)], []
    for each in flood:
        engine.add(each)
    for _ in range(5):
        seen += engine.step()
    assert engine.scheduler.preemptions == 0
    assert steps_until_answered(engine, asking(30, 2, seed=9, **claim), seen) == 1 + lookahead
    assert engine.scheduler.preemptions > 0
    seen += [delta for deltas in iter(engine.step, None) for delta in deltas]
    for each in flood:
        assert tokens_of(d for d in seen if d.attempt == each.attempt) == continuation(each.prompt.tokens, 12)


@pytest.mark.parametrize(("before", "weight"), [("absent", 3), ("served alone", 1), ("running", 1)])
def test_a_flood_that_has_just_begun_does_not_spend_its_head_start_on_a_light_tenant(before, weight):
    engine, light = ledger_engine(sequences=3)[0], Tenant("light", weight)
    if before != "absent":
        for seed in range(MAX_CREDIT_TOKENS // 32):
            steps_until_answered(engine, asking(32, 1, 100 + seed, tenant=light))
    if before == "running":
        steps_until_answered(engine, asking(8, 3, seed=10, tenant=light))
    for seed in range(8):
        engine.add(asking(8, 40, seed, tenant=GREEDY))
    for _ in range(5):
        engine.step()
    assert steps_until_answered(engine, asking(8, 2, seed=9, tenant=light)) == 1


@pytest.mark.parametrize("field", ["tenant", "priority"])
def test_a_step_tries_few_of_many_waiting_lanes_and_a_newcomer_still_starts(field, monkeypatch):
    engine, _ = ledger_engine(blocks=400, sequences=2, step_tokens=200)
    for number in range(100):
        claim = {"tenant": Tenant(str(number))} if field == "tenant" else {"priority": number}
        engine.add(asking(8, 50, number, **claim))
    engine.step()
    tries, displaceable = [], FairPolicy.displaceable
    monkeypatch.setattr(FairPolicy, "displaceable", lambda *arguments: tries.append(1) or displaceable(*arguments))
    engine.step()
    assert 0 < len(tries) <= MAX_BLOCKED_FLOWS
    assert steps_until_answered(engine, asking(8, 1, seed=100, priority=-1)) == 1


def test_tenants_whose_sequences_do_not_fit_together_take_turns_and_finish():
    engine, _ = ledger_engine(blocks=110, step_tokens=400)
    first, second = asking(240, 200, 1, tenant=GREEDY), asking(240, 200, 2, tenant=LIGHT)
    engine.add(first)
    assert steps_until_answered(engine, second) == TURN_TOKENS + 1
    assert [deltas[-1].position for deltas in engine.run([]).values()] == [199, 199]
    assert engine.scheduler.preemptions <= 2


def test_long_prompts_share_the_steps_by_weight():
    scheduler = ledger_engine(blocks=10_000, step_tokens=100)[0].scheduler
    prompts = [asking(15_000, 1, weight, tenant=Tenant(str(weight), weight)) for weight in (1, 3)]
    for each in prompts:
        scheduler.add(each)
    left = []
    for _ in range(2):  # in the first round they use up their head starts
        for _ in range(80):
            scheduler.schedule()
        left.append(scheduler.prefilling())
    assert [left[0][each.attempt] - left[1][each.attempt] for each in prompts] == pytest.approx([2000, 6000], abs=100)


@pytest.mark.parametrize("tenant", [GREEDY, LIGHT], ids=["same tenant", "another"])
@pytest.mark.parametrize("long_prompts", [1, 3])
def test_a_short_prompt_does_not_wait_for_long_ones(tenant, long_prompts):
    engine, _ = ledger_engine(blocks=200, step_tokens=16)
    for seed in range(long_prompts):
        engine.add(asking(200, 1, seed, tenant=GREEDY))
    engine.step()
    assert steps_until_answered(engine, asking(8, 1, seed=9, tenant=tenant)) == 1


def test_endless_short_prompts_leave_half_of_each_step_to_a_long_one():
    engine, _ = ledger_engine(blocks=400, sequences=100, step_tokens=16)
    engine.add(long := asking(160, 1, seed=0))
    for step in range(160 // 8):
        for each in range(3):
            engine.add(asking(8, 1, seed=1 + 3 * step + each))
        engine.step()
    assert long.attempt not in engine.scheduler.prefilling()


def test_a_report_has_each_tenants_part_of_the_load():
    engine, _ = ledger_engine(sequences=1, step_tokens=4)
    for seed, (tenant, priority) in enumerate([(GREEDY, 0), (GREEDY, 1), (LIGHT, 1)]):
        engine.add(asking(10, 1, seed, tenant=tenant, priority=priority))
    report = engine.report(engine.step(), [])
    assert report.tenants == [TenantLoad(GREEDY, 2, 16), TenantLoad(LIGHT, 1, 10)]
