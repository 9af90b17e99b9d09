"""A flood's prompts do not lengthen the steps that a light tenant waits for, and the flood loses little by that."""

from itertools import count

import pytest

from tests.worker.engine.ledger import VOCAB_SIZE, continuation, ledger_engine
from tests.worker.requests import random_prompt, request, tokens_of
from tokenyard.protocol.generation import Tenant
from tokenyard.worker.engine import spreading

GREEDY, LIGHT = Tenant("greedy"), Tenant("light")
SLOTS, STEP_TOKENS, PROMPT_TOKENS = 8, 512, 32


class Flood:
    """An engine with a long queue of one tenant's requests, whose answers all have the same length."""

    def __init__(self, max_tokens=40, prompt_tokens=PROMPT_TOKENS, lookahead=0, **fields):
        self.engine, self._runner = ledger_engine(2000, SLOTS, STEP_TOKENS, lookahead, shares_blocks=False)
        self.deltas, self._seeds = [], count()
        self.requests = [self.add(prompt_tokens, max_tokens, tenant=GREEDY, **fields) for _ in range(80)]
        self.run(3)

    def add(self, prompt_tokens=PROMPT_TOKENS, max_tokens=2, **fields):
        generate = request(random_prompt(prompt_tokens, next(self._seeds), VOCAB_SIZE), max_tokens, **fields)
        self.engine.add(generate)
        return generate

    def run(self, steps):
        """Runs so many steps, and returns the number of tokens in each."""
        for _ in range(steps):
            self.deltas += self.engine.step()
        return [sum(chunk.end - chunk.start for chunk in step.chunks) for step in self._runner.steps[-steps:]]

    def tokens_of(self, generate):
        return tokens_of(delta for delta in self.deltas if delta.attempt == generate.attempt)


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("claim", [{"tenant": LIGHT}, {"tenant": GREEDY, "priority": -1}], ids=["tenant", "priority"])
def test_steps_stay_short_beside_a_light_tenant_and_the_flood_keeps_its_tokens(lookahead, claim):
    flood, sizes = Flood(lookahead=lookahead), []
    flood.add(**claim)
    flood.run(20)
    for _ in range(10):
        light = flood.add(**claim)
        sizes += flood.run(1 + lookahead)
        assert flood.tokens_of(light)
        sizes += flood.run(14)
    assert max(sizes) <= 2 * PROMPT_TOKENS
    for each in flood.requests[: 3 * SLOTS]:
        assert flood.tokens_of(each) == continuation(each.prompt.tokens, 40)


@pytest.mark.parametrize(
    ("claim", "requests"),
    [({"tenant": GREEDY}, 1), ({"tenant": LIGHT}, 40), ({"tenant": LIGHT, "priority": 1}, 1)],
    ids=["alone", "beside another flood", "beside a worse priority"],
)
def test_with_no_light_tenant_a_flood_refills_its_slots_at_once(claim, requests):
    flood = Flood()
    for _ in range(requests):
        flood.add(max_tokens=40, **claim)
    assert max(flood.run(100)[20:]) >= SLOTS // 2 * PROMPT_TOKENS


def test_a_flood_is_not_spread_for_a_light_tenant_of_a_worse_priority_beside_another_flood():
    flood = Flood()
    flood.add(tenant=LIGHT)
    flood.run(20)
    for _ in range(40):
        flood.add(tenant=Tenant("urgent"), priority=-1)
    assert flood.run(1) == [SLOTS * PROMPT_TOKENS]


def test_spreading_ends_some_time_after_the_light_tenant_has_left(monkeypatch):
    monkeypatch.setattr(spreading, "SPREAD_STEPS", 10)
    flood = Flood()
    flood.add(tenant=LIGHT)
    assert max(flood.run(50)) >= SLOTS // 2 * PROMPT_TOKENS


def test_a_flood_of_long_prompts_soon_has_whole_steps_again():
    flood = Flood(max_tokens=1, prompt_tokens=400)
    sizes = []
    for _ in range(70):
        flood.add(tenant=LIGHT)
        sizes += flood.run(1)
    assert min(sizes) < STEP_TOKENS and sizes[-10:] == 10 * [STEP_TOKENS]
