import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenyard.deploy.planning.plan import Pool
from tokenyard.deploy.supervisor.reconciler import (
    DRAIN_S,
    LOADING_SILENCE_TIMEOUT_S,
    MAX_BACK_OFF_S,
    PLACEMENT_TIMEOUT_S,
    SILENCE_TIMEOUT_S,
    Kill,
    Reconciler,
    Retire,
    Start,
)
from tokenyard.protocol.generation import Pong
from tokenyard.worker.settings import EngineSettings

WELL = Pong({})
STUCK = Pong({}, step_s=31, expected_step_s=0.1)


def pool(role="both", size=1, headroom=0):
    return Pool("model", role, size, EngineSettings("folder"), max_waiting=8, headroom=headroom)


def reconciler_of(*pools, fits=True):
    numbers = itertools.count()
    return Reconciler(list(pools), lambda _: f"w{next(numbers)}", lambda *_: fits)


def serving():
    """A reconciler whose one worker, w0, became ready at time 0."""
    reconciler = reconciler_of(pool())
    reconciler.decide(0)
    reconciler.listening("w0", 0)
    reconciler.loaded("w0", 0)
    return reconciler


def next_start(reconciler, now_s):
    """When the reconciler next starts a worker, and its id."""
    for when_s in range(now_s, now_s + 1000):
        if decisions := reconciler.decide(when_s):
            return when_s, decisions[0].worker
    raise AssertionError("no worker was started")


def test_a_draining_worker_is_replaced_at_once_and_only_once_and_has_a_deadline():
    reconciler = serving()
    for now_s in (1, 2):
        reconciler.draining("w0", now_s)
    assert reconciler.decide(2) == [Start("w1", pool())]
    reconciler.answered("w0", WELL, DRAIN_S)
    assert reconciler.decide(DRAIN_S) == []
    assert reconciler.decide(DRAIN_S + 1) == [Kill("w0", "has not drained in 300 s")]
    assert reconciler.decide(DRAIN_S + 100) == []


def test_every_pool_is_filled_once():
    decode, prefill = pool("decode", 2), pool("prefill")
    reconciler = reconciler_of(decode, prefill)
    assert reconciler.decide(0) == [Start("w0", decode), Start("w1", decode), Start("w2", prefill)]
    assert reconciler.decide(1) == []


def test_a_worker_that_served_is_replaced_at_once_under_a_new_id():
    reconciler = serving()
    reconciler.ended("w0", 5)
    assert reconciler.decide(5) == [Start("w1", pool())]


def test_a_silent_worker_is_killed_and_replaced_once():
    reconciler = serving()
    reconciler.answered("w0", WELL, 100)
    assert reconciler.decide(100 + SILENCE_TIMEOUT_S - 1) == []
    assert reconciler.decide(100 + SILENCE_TIMEOUT_S) == [Kill("w0", "has been silent for 15 s"), Start("w1", pool())]
    reconciler.ended("w0", 200)
    assert reconciler.decide(200) == []


def test_the_routers_word_does_not_keep_a_silent_worker_alive():
    reconciler = serving()
    reconciler.loaded("w0", SILENCE_TIMEOUT_S)
    assert isinstance(reconciler.decide(SILENCE_TIMEOUT_S)[0], Kill)


def test_a_worker_that_stays_stuck_is_killed():
    reconciler = serving()
    reconciler.answered("w0", STUCK, SILENCE_TIMEOUT_S)
    assert reconciler.decide(SILENCE_TIMEOUT_S)[0] == Kill("w0", "is stuck in a step")


def test_a_step_that_spans_a_pause_of_the_whole_machine_is_forgiven():
    reconciler = serving()
    reconciler.answered("w0", STUCK, 1)
    assert reconciler.decide(1) == []
    reconciler.answered("w0", WELL, 2)
    assert reconciler.decide(1 + SILENCE_TIMEOUT_S) == []


def test_a_long_step_that_was_expected_is_not_stuck():
    reconciler = serving()
    reconciler.answered("w0", Pong({}, step_s=500, expected_step_s=100), 500)
    assert reconciler.decide(500) == []


def test_a_worker_may_wait_for_a_place_and_load_for_as_long_as_it_answers():
    reconciler = reconciler_of(pool())
    reconciler.decide(0)
    assert reconciler.decide(10_000) == []
    reconciler.listening("w0", 10_000)
    assert reconciler.decide(10_000 + LOADING_SILENCE_TIMEOUT_S - 1) == []
    reconciler.answered("w0", WELL, 20_000)
    assert reconciler.decide(20_000) == []
    assert isinstance(reconciler.decide(20_000 + LOADING_SILENCE_TIMEOUT_S)[0], Kill)


def test_silence_while_loading_is_not_held_against_a_worker_once_it_is_ready():
    reconciler = reconciler_of(pool())
    reconciler.decide(0)
    reconciler.listening("w0", 0)
    reconciler.loaded("w0", 100)
    assert reconciler.decide(101) == []


def test_failures_to_load_back_off_until_a_worker_is_ready():
    reconciler = reconciler_of(pool())
    now_s, worker = next_start(reconciler, 0)
    waits_s = []
    for becomes_ready in [False] * 8 + [True, False]:
        if becomes_ready:
            reconciler.loaded(worker, now_s)
        reconciler.ended(worker, now_s)
        started_s, worker = next_start(reconciler, now_s)
        waits_s.append(started_s - now_s)
        now_s = started_s
    assert waits_s == [1, 2, 4, 8, 16, 32, 60, 60, 0, 1]


def come_up(reconciler, worker, node="node", now_s=0):
    reconciler.placed(worker, node)
    reconciler.loaded(worker, now_s)


def test_a_pool_shrinks_by_what_costs_least_and_nothing_is_replaced():
    elastic = pool(headroom=3)
    reconciler = reconciler_of(elastic)
    reconciler.resize(elastic, 3)
    assert len(reconciler.decide(0)) == 3
    come_up(reconciler, "w0")
    come_up(reconciler, "w2")
    reconciler.resize(elastic, 4)
    decisions = []
    for size in (3, 2, 1):
        reconciler.resize(elastic, size)
        decisions.append(reconciler.decide(1))
    unneeded = "is no longer needed"
    assert decisions == [[], [Retire("w1", unneeded, drain=False)], [Retire("w2", unneeded, drain=True)]]
    reconciler.draining("w2", 2)
    for worker in ("w1", "w2"):
        reconciler.ended(worker, 3)
    assert reconciler.decide(4) == []
    assert reconciler.members(elastic) == ["w0"]


def test_a_worker_on_a_stopping_node_drains_at_once_if_another_serves():
    pair = pool(size=2)
    reconciler = reconciler_of(pair)
    reconciler.decide(0)
    come_up(reconciler, "w0", "a")
    come_up(reconciler, "w1", "b")
    reconciler.evacuate({"a": 300}, 0)
    assert reconciler.decide(1) == [Retire("w0", "is on a node that is stopping"), Start("w2", pair)]
    reconciler.evacuate({"a": 300}, 0)
    assert reconciler.decide(2) == []


def test_the_last_worker_serves_until_its_replacement_does():
    reconciler = serving()
    reconciler.placed("w0", "a")
    reconciler.evacuate({"a": 300}, 0)
    assert reconciler.decide(0) == [Start("w1", pool())]
    reconciler.placed("w1", "b")
    assert reconciler.decide(PLACEMENT_TIMEOUT_S) == []
    reconciler.loaded("w1", PLACEMENT_TIMEOUT_S)
    assert [each.worker for each in reconciler.decide(PLACEMENT_TIMEOUT_S)] == ["w0"]


def test_the_last_worker_makes_way_if_its_replacement_has_no_room():
    single = pool()
    reconciler = reconciler_of(single)
    reconciler.adopt("old", single, "a", outdated=True, now_s=0)
    assert reconciler.decide(0) == [Start("w0", single)]
    assert reconciler.decide(PLACEMENT_TIMEOUT_S - 1) == []
    assert reconciler.decide(PLACEMENT_TIMEOUT_S) == [Retire("old", "has outdated settings")]


def test_adoption_keeps_a_pool_at_the_size_that_it_had_grown_to_within_its_bounds():
    elastic = pool(headroom=1)
    reconciler = reconciler_of(elastic)
    for worker in "abc":
        reconciler.adopt(worker, elastic, "node", outdated=False, now_s=0)
    assert reconciler.decide(0) == [Retire("c", "is no longer needed")]
    assert reconciler.members(elastic) == ["a", "b"]


@pytest.mark.parametrize("order", [("old", "new"), ("new", "old")])
def test_an_adopted_worker_that_is_draining_leaves_its_place_to_its_replacement(order):
    single = pool()
    reconciler = reconciler_of(single)
    for worker in order:
        reconciler.adopt(worker, single, "node", outdated=False, now_s=0, draining=worker == "old")
    assert reconciler.decide(0) == []
    assert reconciler.members(single) == ["new"]


def test_of_too_many_adopted_workers_an_outdated_one_goes():
    single = pool()
    reconciler = reconciler_of(single)
    for worker in ("old", "new"):
        reconciler.adopt(worker, single, "node", outdated=worker == "old", now_s=0)
    assert reconciler.decide(0) == [Retire("old", "is no longer needed")]


def test_outdated_workers_go_one_at_a_time_and_a_replacement_that_cannot_load_halts_that():
    pair = pool(size=2)
    reconciler = reconciler_of(pair)
    for worker in "ab":
        reconciler.adopt(worker, pair, "node", outdated=True, now_s=0)
    assert reconciler.decide(0) == [Retire("a", "has outdated settings"), Start("w0", pair)]
    for worker in ("a", "w0"):
        reconciler.ended(worker, 0)
    assert reconciler.decide(0) == []
    assert reconciler.decide(1) == [Start("w1", pair)]
    assert reconciler.decide(2) == []
    come_up(reconciler, "w1", now_s=2)
    assert reconciler.decide(3) == [Retire("b", "has outdated settings"), Start("w2", pair)]


def adopted(size, *workers, outdated=True, fits=True):
    """A pool, and its reconciler. The workers have the identity "old", and streams."""
    reconciler = reconciler_of(made := pool(size=size), fits=fits)
    for worker in workers:
        reconciler.adopt(worker, made, "node", outdated, now_s=0)
        reconciler.reported(worker, "old", 4096, busy=True)
    return made, reconciler


def decide_with_all_well(reconciler, now_s):
    for worker in ("a", "b", "w0", "w1", "w2"):
        reconciler.answered(worker, WELL, now_s)
    return [(type(each), each.worker) for each in reconciler.decide(now_s)]


@pytest.mark.parametrize(
    ("heir", "busy", "kept"),
    [
        (("new", 4096), True, True),
        (("new", 4096), False, False),
        (("old", 4096), True, False),
        (("old", 512), True, True),
    ],
)
def test_a_drain_has_no_deadline_while_no_other_worker_has_its_streams_identity_and_context(heir, busy, kept):
    _, reconciler = adopted(1, "a")
    reconciler.decide(0)
    come_up(reconciler, "w0")
    reconciler.reported("w0", *heir, busy=False)
    assert decide_with_all_well(reconciler, 0) == [(Retire, "a")]
    reconciler.reported("a", "old", 4096, busy)
    assert decide_with_all_well(reconciler, 10 * DRAIN_S) == ([] if kept else [(Kill, "a")])


def test_the_last_worker_drains_before_its_node_stops_though_its_replacement_is_still_loading():
    _, reconciler = adopted(1, "a", outdated=False)
    reconciler.evacuate({"node": 300}, now_s=0)
    assert decide_with_all_well(reconciler, 0) == [(Start, "w0")]
    reconciler.placed("w0", "another")
    reconciler.evacuate({"node": 61}, now_s=239)
    assert decide_with_all_well(reconciler, 239) == []
    assert decide_with_all_well(reconciler, 240) == [(Retire, "a")]


def test_a_drain_that_is_asked_for_begins_at_once_but_for_the_last_worker_which_waits_for_a_replacement():
    _, reconciler = adopted(2, "a", "b", outdated=False)
    reconciler.asked_to_drain("a")
    assert decide_with_all_well(reconciler, 0) == [(Retire, "a"), (Start, "w0")]
    for _ in range(2):
        reconciler.asked_to_drain("b")
    assert decide_with_all_well(reconciler, 0) == [(Start, "w1")]
    assert decide_with_all_well(reconciler, 100) == []  # neither has room, until "a" has drained
    reconciler.ended("a", 100)
    assert decide_with_all_well(reconciler, 101) == []
    come_up(reconciler, "w0", now_s=102)
    assert decide_with_all_well(reconciler, 102) == [(Retire, "b")]


def test_two_last_workers_with_no_spare_room_do_not_make_way_together():
    _, reconciler = adopted(2, "a", "b", outdated=False)
    for worker in "ab":
        reconciler.asked_to_drain(worker)
    assert decide_with_all_well(reconciler, 0) == [(Start, "w0"), (Start, "w1")]
    assert decide_with_all_well(reconciler, PLACEMENT_TIMEOUT_S) == [(Retire, "a")]


@pytest.mark.parametrize("stopping", [False, True])
def test_the_last_worker_does_not_make_way_for_one_that_would_not_fit_unless_its_node_is_stopping(stopping):
    _, reconciler = adopted(1, "a", fits=False)
    reconciler.evacuate({"node": math.inf} if stopping else {}, 0)
    reconciler.decide(0)
    assert decide_with_all_well(reconciler, 1000) == ([(Retire, "a")] if stopping else [])


@pytest.mark.parametrize(("node", "makes_way"), [("node", True), ("another", False)])
def test_the_last_worker_makes_way_if_it_holds_the_memory_that_its_replacement_needs(node, makes_way):
    _, reconciler = adopted(1, "a")
    reconciler.decide(0)
    reconciler.placed("w0", node)
    reconciler.crowded_out("w0")
    reconciler.ended("w0", 1)
    assert decide_with_all_well(reconciler, 1) == ([(Retire, "a")] if makes_way else [])


@pytest.mark.parametrize(
    ("size", "old", "claim", "updated", "fewest_serving"),
    [(3, 3, 1, 3, 2), (5, 3, 1, 3, 2), (4, 4, 2, 2, 1), (3, 3, 9, 0, 2)],
    ids=["a full node", "more workers than fit", "workers that need more room", "workers that can never fit"],
)
def test_an_update_with_no_spare_room_goes_as_far_as_the_room_allows(size, old, claim, updated, fewest_serving):
    """A node that its old workers fill. A drain takes 30 s, placing a worker 2 s, and loading it 40 s."""
    claims = {f"old{number}": 1 for number in range(old)}  # of those that are placed
    serving, waiting, due, counts = set(claims), [], {}, []

    def fits_without(_, gone):
        return claim + sum(each for worker, each in claims.items() if worker not in gone) <= old

    numbers, updating = itertools.count(), pool(size=size)
    reconciler = Reconciler([updating], lambda _: f"new{next(numbers)}", fits_without)
    for worker in claims:
        reconciler.adopt(worker, updating, "node", outdated=True, now_s=0)
    for now_s in range(1000):
        for worker in claims:
            reconciler.answered(worker, WELL, now_s)
        for event, worker in due.pop(now_s, []):
            if event == "placed":
                reconciler.placed(worker, "node")
            elif event == "loaded":
                reconciler.loaded(worker, now_s)
                serving.add(worker)
            else:
                reconciler.ended(worker, now_s)
                del claims[worker]
        for decision in reconciler.decide(now_s):
            if isinstance(decision, Start):
                waiting.append(decision.worker)
            else:
                serving.remove(decision.worker)
                due.setdefault(now_s + 30, []).append(("ended", decision.worker))
        if waiting and fits_without(updating, ()):
            claims[worker := waiting.pop(0)] = claim
            due.setdefault(now_s + 2, []).append(("placed", worker))
            due.setdefault(now_s + 42, []).append(("loaded", worker))
        counts.append(len(serving))
    assert sum(worker.startswith("new") for worker in serving) == updated
    assert len(serving) == (updated or old - 1)
    assert min(counts) == fewest_serving


@given(st.lists(st.tuples(st.sampled_from(["listening", "loaded", "ended"]), st.integers(0, 8), st.integers(0, 200))))
def test_pools_never_overfill_and_always_refill(events):
    sizes = {"decode": 2, "prefill": 1}
    reconciler = reconciler_of(*(pool(role, size) for role, size in sizes.items()))
    running, now_s = {}, 0

    def carry_out():
        for decision in reconciler.decide(now_s):
            if isinstance(decision, Start):
                running[decision.worker] = decision.pool.role
            else:
                del running[decision.worker]
        return {role: list(running.values()).count(role) for role in sizes}

    for event, number, elapsed_s in events:
        assert all(count <= sizes[role] for role, count in carry_out().items())
        getattr(reconciler, event)(f"w{number}", now_s)
        if event == "ended":
            running.pop(f"w{number}", None)
        now_s += elapsed_s
    for elapsed_s in (LOADING_SILENCE_TIMEOUT_S, MAX_BACK_OFF_S):
        now_s += elapsed_s
        counts = carry_out()
    assert counts == sizes
