"""The scaler and the choice of a node, against a pool whose load is a function of time."""

import random

import pytest
from msgspec import structs

from tokenyard.deploy.cluster.nodes import Node
from tokenyard.deploy.planning.plan import Delays, Pool
from tokenyard.deploy.supervisor.scaling import Scaler
from tokenyard.deploy.supervisor.spread import pick_node
from tokenyard.protocol.model import ModelCard
from tokenyard.protocol.routing import Member, Occupancy, WorkerInfo
from tokenyard.worker.settings import EngineSettings

SLOTS, BLOCKS, LOADING_S = 10, 1000, 30
POOL = Pool("model", "both", 1, EngineSettings("folder"), max_waiting=8, gpu_claim=1, headroom=7)
WORKER = WorkerInfo("w", "model", "address", "host", 1, card=ModelCard("", 16, 100, 100, max_num_seqs=SLOTS))


def sizes(load, length_s=2000):
    """The sizes that the pool goes through. `load` gives each worker's occupancy, from the time and their number."""
    scaler, history, ready, changed_s = Scaler(POOL, Delays(up_s=10, down_s=60)), [1], 1, 0
    for now_s in range(length_s):
        ready = history[-1] if now_s >= changed_s + LOADING_S else min(ready, history[-1])
        size = scaler.advise(history[-1], [Member(WORKER, load(now_s, ready))] * ready, now_s)
        if size != history[-1]:
            history.append(size)
            changed_s = now_s
    return history


def streams(count, workers, blocks_each=1):
    each = round(count / workers)
    running = min(each, SLOTS, BLOCKS // blocks_each)
    return Occupancy(running, each - running, blocks_total=BLOCKS, blocks_in_use=running * blocks_each)


def test_a_step_in_load_is_followed_up_and_down():
    assert sizes(lambda now_s, workers: streams(45 if now_s < 1000 else 2, workers)) == [1, 2, 4, 5, 1]


def test_a_pool_stays_within_its_bounds():
    assert sizes(lambda now_s, workers: streams(500 if now_s < 1000 else 0, workers)) == [1, 2, 4, 8, 1]


def test_kv_pressure_adds_a_worker_before_anything_waits():
    assert sizes(lambda _, workers: streams(4, workers, blocks_each=240)) == [1, 2]


def test_bursts_that_are_over_before_a_worker_could_load_change_nothing():
    assert sizes(lambda now_s, workers: streams(50 if now_s % 30 < 5 else 3, workers)) == [1]


@pytest.mark.parametrize("count", [0, 50])
def test_one_sample_after_the_router_has_been_away_changes_nothing(count):
    scaler = Scaler(POOL, Delays(up_s=10, down_s=60))
    assert scaler.advise(2, [Member(WORKER, streams(16, 2))] * 2, 0) == 2
    assert scaler.advise(2, [Member(WORKER, streams(count, 2))] * 2, 100) == 2


@pytest.mark.parametrize("mean", range(4, 80, 3))
def test_a_steady_noisy_load_never_makes_it_turn_back_twice(mean):
    noise = random.Random(mean)
    history = sizes(lambda _, workers: streams(mean * noise.uniform(0.7, 1.3), workers), 600)
    peak = history.index(max(history))
    assert history[: peak + 1] == sorted(history[: peak + 1])
    assert history[peak:] == sorted(history[peak:], reverse=True)


def test_workers_that_are_busy_with_prompts_are_kept_though_they_hold_little():
    def prompts(_, workers):
        return Occupancy(running=1, waiting=2 if workers == 1 else 0, queued_tokens=500, blocks_total=BLOCKS)

    assert sizes(prompts) == [1, 2]


def test_workers_spread_over_the_nodes_that_have_room():
    nodes = [Node("head", "", 8, 0), Node("going", "", 8, 4, draining=True), Node("a", "", 8, 4), Node("b", "", 8, 2)]
    residents = []
    for _ in range(7):
        residents.append((pick_node(POOL, nodes, residents), POOL))
    assert [node for node, _ in residents] == ["a", "b", "a", "b", "a", "a", None]


def test_ranks_that_claim_over_half_a_gpu_each_need_a_card_of_their_own():
    pool, nodes = structs.replace(POOL, gpu_claim=0.501), [Node("a", "", 8, 4)]
    assert [pick_node(pool, nodes, [("a", pool)] * placed) for placed in (3, 4)] == ["a", None]


def test_a_node_that_may_be_cut_off_is_picked_only_if_no_other_has_room():
    nodes = [Node("silent", "", 8, 2), Node("well", "", 8, 2)]
    assert pick_node(POOL, nodes, [("well", POOL)], avoided={"silent"}) == "well"
    assert pick_node(POOL, nodes, [("well", POOL)] * 2, avoided={"silent"}) == "silent"
