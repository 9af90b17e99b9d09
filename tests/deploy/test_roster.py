import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenyard.deploy.plan import Pool
from tokenyard.deploy.supervisor.roster import (
    DRAIN_S,
    LOADING_PATIENCE_S,
    MAX_BACK_OFF_S,
    PATIENCE_S,
    PLACING_S,
    Dismiss,
    Kill,
    Roster,
    Start,
)
from tokenyard.protocol.generation import Pong
from tokenyard.worker.settings import EngineSettings

WELL = Pong({})
STUCK = Pong({}, step_s=31, expected_step_s=0.1)


def pool(role="both", size=1, headroom=0):
    return Pool("model", role, size, EngineSettings("folder"), max_waiting=8, headroom=headroom)


def roster_of(*pools):
    numbers = itertools.count()
    return Roster(list(pools), lambda _: f"w{next(numbers)}")


def serving():
    """A roster whose one worker, w0, became ready at time 0."""
    roster = roster_of(pool())
    roster.decide(0)
    roster.listening("w0", 0)
    roster.loaded("w0", 0)
    return roster


def next_start(roster, now_s):
    """When the roster next starts a worker, and its id."""
    for when_s in range(now_s, now_s + 1000):
        if decisions := roster.decide(when_s):
            return when_s, decisions[0].worker
    raise AssertionError("no worker was started")


def test_a_draining_worker_is_replaced_at_once_and_only_once_and_has_a_deadline():
    roster = serving()
    for now_s in (1, 2):
        roster.draining("w0", now_s)
    assert roster.decide(2) == [Start("w1", pool())]
    roster.answered("w0", WELL, DRAIN_S)
    assert roster.decide(DRAIN_S) == []
    assert roster.decide(DRAIN_S + 1) == [Kill("w0", "has not drained in 300 s")]
    assert roster.decide(DRAIN_S + 100) == []


def test_every_pool_is_filled_once():
    decode, prefill = pool("decode", 2), pool("prefill")
    roster = roster_of(decode, prefill)
    assert roster.decide(0) == [Start("w0", decode), Start("w1", decode), Start("w2", prefill)]
    assert roster.decide(1) == []


def test_a_worker_that_served_is_replaced_at_once_under_a_new_id():
    roster = serving()
    roster.ended("w0", 5)
    assert roster.decide(5) == [Start("w1", pool())]


def test_a_silent_worker_is_killed_and_replaced_once():
    roster = serving()
    roster.answered("w0", WELL, 100)
    assert roster.decide(100 + PATIENCE_S - 1) == []
    assert roster.decide(100 + PATIENCE_S) == [Kill("w0", "has been silent for 15 s"), Start("w1", pool())]
    roster.ended("w0", 200)
    assert roster.decide(200) == []


def test_the_routers_word_does_not_keep_a_silent_worker_alive():
    roster = serving()
    roster.loaded("w0", PATIENCE_S)
    assert isinstance(roster.decide(PATIENCE_S)[0], Kill)


def test_a_worker_that_stays_stuck_is_killed():
    roster = serving()
    roster.answered("w0", STUCK, PATIENCE_S)
    assert roster.decide(PATIENCE_S)[0] == Kill("w0", "is stuck in a step")


def test_a_step_that_spans_a_pause_of_the_whole_machine_is_forgiven():
    roster = serving()
    roster.answered("w0", STUCK, 1)
    assert roster.decide(1) == []
    roster.answered("w0", WELL, 2)
    assert roster.decide(1 + PATIENCE_S) == []


def test_a_long_step_that_was_expected_is_not_stuck():
    roster = serving()
    roster.answered("w0", Pong({}, step_s=500, expected_step_s=100), 500)
    assert roster.decide(500) == []


def test_a_worker_may_wait_for_a_place_and_load_for_as_long_as_it_answers():
    roster = roster_of(pool())
    roster.decide(0)
    assert roster.decide(10_000) == []
    roster.listening("w0", 10_000)
    assert roster.decide(10_000 + LOADING_PATIENCE_S - 1) == []
    roster.answered("w0", WELL, 20_000)
    assert roster.decide(20_000) == []
    assert isinstance(roster.decide(20_000 + LOADING_PATIENCE_S)[0], Kill)


def test_silence_while_loading_is_not_held_against_a_worker_once_it_is_ready():
    roster = roster_of(pool())
    roster.decide(0)
    roster.listening("w0", 0)
    roster.loaded("w0", 100)
    assert roster.decide(101) == []


def test_failures_to_load_back_off_until_a_worker_is_ready():
    roster = roster_of(pool())
    now_s, worker = next_start(roster, 0)
    waits_s = []
    for becomes_ready in [False] * 8 + [True, False]:
        if becomes_ready:
            roster.loaded(worker, now_s)
        roster.ended(worker, now_s)
        started_s, worker = next_start(roster, now_s)
        waits_s.append(started_s - now_s)
        now_s = started_s
    assert waits_s == [1, 2, 4, 8, 16, 32, 60, 60, 0, 1]


def come_up(roster, worker, node="node", now_s=0):
    roster.placed(worker, node)
    roster.loaded(worker, now_s)


def test_a_pool_shrinks_by_what_costs_least_and_nothing_is_replaced():
    elastic = pool(headroom=3)
    roster = roster_of(elastic)
    roster.resize(elastic, 3)
    assert len(roster.decide(0)) == 3
    come_up(roster, "w0")
    come_up(roster, "w2")
    roster.resize(elastic, 4)
    decisions = []
    for size in (3, 2, 1):
        roster.resize(elastic, size)
        decisions.append(roster.decide(1))
    unneeded = "is no longer needed"
    assert decisions == [[], [Dismiss("w1", unneeded, drain=False)], [Dismiss("w2", unneeded, drain=True)]]
    roster.draining("w2", 2)
    for worker in ("w1", "w2"):
        roster.ended(worker, 3)
    assert roster.decide(4) == []
    assert roster.members(elastic) == ["w0"]


def test_a_worker_on_a_stopping_node_drains_at_once_if_another_serves():
    pair = pool(size=2)
    roster = roster_of(pair)
    roster.decide(0)
    come_up(roster, "w0", "a")
    come_up(roster, "w1", "b")
    roster.evacuate({"a"})
    assert roster.decide(1) == [Dismiss("w0", "is on a node that is stopping"), Start("w2", pair)]
    roster.evacuate({"a"})
    assert roster.decide(2) == []


def test_the_last_worker_serves_until_its_replacement_does():
    roster = serving()
    roster.placed("w0", "a")
    roster.evacuate({"a"})
    assert roster.decide(0) == [Start("w1", pool())]
    roster.placed("w1", "b")
    assert roster.decide(PLACING_S) == []
    roster.loaded("w1", PLACING_S)
    assert [each.worker for each in roster.decide(PLACING_S)] == ["w0"]


def test_the_last_worker_makes_way_if_its_replacement_has_no_room():
    single = pool()
    roster = roster_of(single)
    roster.adopt("old", single, "a", outdated=True, now_s=0)
    assert roster.decide(0) == [Start("w0", single)]
    assert roster.decide(PLACING_S - 1) == []
    assert roster.decide(PLACING_S) == [Dismiss("old", "has outdated settings")]


def test_adoption_keeps_a_pool_at_the_size_that_it_had_grown_to_within_its_bounds():
    elastic = pool(headroom=1)
    roster = roster_of(elastic)
    for worker in "abc":
        roster.adopt(worker, elastic, "node", outdated=False, now_s=0)
    assert roster.decide(0) == [Dismiss("c", "is no longer needed")]
    assert roster.members(elastic) == ["a", "b"]


@pytest.mark.parametrize("order", [("old", "new"), ("new", "old")])
def test_an_adopted_worker_that_is_draining_leaves_its_place_to_its_replacement(order):
    single = pool()
    roster = roster_of(single)
    for worker in order:
        roster.adopt(worker, single, "node", outdated=False, now_s=0, draining=worker == "old")
    assert roster.decide(0) == []
    assert roster.members(single) == ["new"]


def test_of_too_many_adopted_workers_an_outdated_one_goes():
    single = pool()
    roster = roster_of(single)
    for worker in ("old", "new"):
        roster.adopt(worker, single, "node", outdated=worker == "old", now_s=0)
    assert roster.decide(0) == [Dismiss("old", "is no longer needed")]


def test_outdated_workers_go_one_at_a_time_and_a_replacement_that_cannot_load_halts_that():
    pair = pool(size=2)
    roster = roster_of(pair)
    for worker in "ab":
        roster.adopt(worker, pair, "node", outdated=True, now_s=0)
    assert roster.decide(0) == [Dismiss("a", "has outdated settings"), Start("w0", pair)]
    for worker in ("a", "w0"):
        roster.ended(worker, 0)
    assert roster.decide(0) == []
    assert roster.decide(1) == [Start("w1", pair)]
    assert roster.decide(2) == []
    come_up(roster, "w1", now_s=2)
    assert roster.decide(3) == [Dismiss("b", "has outdated settings"), Start("w2", pair)]


@given(st.lists(st.tuples(st.sampled_from(["listening", "loaded", "ended"]), st.integers(0, 8), st.integers(0, 200))))
def test_pools_never_overfill_and_always_refill(events):
    sizes = {"decode": 2, "prefill": 1}
    roster = roster_of(*(pool(role, size) for role, size in sizes.items()))
    running, now_s = {}, 0

    def carry_out():
        for decision in roster.decide(now_s):
            if isinstance(decision, Start):
                running[decision.worker] = decision.pool.role
            else:
                del running[decision.worker]
        return {role: list(running.values()).count(role) for role in sizes}

    for event, number, elapsed_s in events:
        assert all(count <= sizes[role] for role, count in carry_out().items())
        getattr(roster, event)(f"w{number}", now_s)
        if event == "ended":
            running.pop(f"w{number}", None)
        now_s += elapsed_s
    for elapsed_s in (LOADING_PATIENCE_S, MAX_BACK_OFF_S):
        now_s += elapsed_s
        counts = carry_out()
    assert counts == sizes
