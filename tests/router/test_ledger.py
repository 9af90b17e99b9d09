"""The router's ledger of what each key uses, over all frontends."""

import pytest

from tokenyard.protocol.quotas import Claim, Quota, QuotaUse
from tokenyard.router.ledger import FORGET_S, Ledger

TWO_AT_ONCE, TEN_A_SECOND = Quota("t", concurrent_requests=2), Quota("t", tokens_per_minute=600)


def granted(ledger, frontend, claim_id, now_s=0.0):
    return ledger.decide(frontend, Claim(claim_id, TWO_AT_ONCE, 1), now_s).reached is None


def test_a_grant_counts_until_its_frontend_has_acted_on_it():
    ledger = Ledger()
    assert [granted(ledger, frontend, 0) for frontend in "abc"] == [True, True, False]
    ledger.record("a", QuotaUse(TWO_AT_ONCE, 0, [0], 0, 0), 0)  # sent before the verdict arrived
    assert not granted(ledger, "c", 1)
    ledger.record("a", QuotaUse(TWO_AT_ONCE, 1, [], 0, 0), 0)
    assert not granted(ledger, "c", 2)
    ledger.record("a", QuotaUse(TWO_AT_ONCE, 0, [], 0, 0), 0)
    assert granted(ledger, "c", 3)


def test_a_dead_frontends_requests_are_forgotten():
    ledger = Ledger()
    ledger.record("dead", QuotaUse(TWO_AT_ONCE, 2, [], 0, 0), 0)
    ledger.expire(FORGET_S - 1)
    assert not granted(ledger, "a", 0)
    ledger.expire(FORGET_S)
    assert len(ledger) == 0 and granted(ledger, "a", 1, FORGET_S)


def test_the_wait_that_is_named_is_just_enough():
    ledger = Ledger()
    ledger.decide("a", Claim(0, TEN_A_SECOND, 100), 0)
    ledger.record("b", QuotaUse(TEN_A_SECOND, 0, [], 699, 699), 0)
    assert ledger.decide("a", Claim(1, TEN_A_SECOND, 1), 0).retry_after_s == pytest.approx(20)
    verdicts = [ledger.decide("a", Claim(2, TEN_A_SECOND, 1), now_s).reached for now_s in (19.9, 20.01)]
    assert verdicts == ["tokens_per_minute", None]


def test_greedy_frontends_together_get_the_rate_and_one_minutes_burst():
    ledger, served = Ledger(), 0
    for tick in range(6000):
        served += 7 * (ledger.decide(tick % 3, Claim(tick, TEN_A_SECOND, 7), tick / 10).reached is None)
    assert served == pytest.approx(11 * 600, abs=7)
