import cProfile
import pstats

import pytest

from tests.router.messages import blocks_of, hello, load, route
from tokenyard.protocol.generation import Tenant
from tokenyard.protocol.routing import Occupancy
from tokenyard.router.load_tracker import RESERVATION_TIMEOUT_S, LoadTracker
from tokenyard.router.table import WorkerTable

PROMPT = range(64)
ROW = 0


class OneWorkerTracker(LoadTracker):
    def __init__(self):
        self.table = WorkerTable()
        self.table.upsert(hello("a").worker)
        super().__init__(self.table)


@pytest.fixture
def tracker():
    """Attempt 1, two choices of a four-block prompt, has just been placed on an idle worker."""
    tracker = OneWorkerTracker()
    tracker.report(ROW, Occupancy())
    tracker.reserve(ROW, route(1, PROMPT, choices=2), uncached_tokens=64, now_s=0)
    return tracker


def tracked_load(tracker):
    """The worker's requests, its queued tokens, and the blocks of the prompt that are reserved on it."""
    return tracker.table.requests[ROW], tracker.table.queued_tokens[ROW], tracker.match(blocks_of(PROMPT))[ROW]


def test_a_placement_reserves_load_and_blocks_at_once(tracker):
    assert tracked_load(tracker) == (2, 64, 4)


def test_a_reservation_adds_to_a_report_that_does_not_know_of_it(tracker):
    tracker.reconcile(ROW, load("a", running=3, waiting=1, queued_tokens=10, arrived=[7]), now_s=1)
    assert tracked_load(tracker) == (6, 74, 4)


@pytest.mark.parametrize("arrived", [[1], []], ids=["told of the arrival", "that message was lost"])
def test_a_request_that_has_arrived_counts_once_and_keeps_its_blocks(tracker, arrived):
    tracker.reconcile(ROW, load("a", running=2, queued_tokens=48, arrived=arrived, prefilling=[1]), now_s=1)
    assert tracked_load(tracker) == (2, 48, 4)


def test_blocks_stay_reserved_until_the_prefill_ends_however_long_it_takes(tracker):
    tracker.reconcile(ROW, load("a", running=2, arrived=[1], prefilling=[1]), now_s=1)
    tracker.reconcile(ROW, load("a", running=2, prefilling=[1]), now_s=10 * RESERVATION_TIMEOUT_S)
    assert tracked_load(tracker) == (2, 0, 4)
    tracker.reconcile(ROW, load("a", running=2), now_s=11 * RESERVATION_TIMEOUT_S)
    assert tracked_load(tracker) == (2, 0, 0)


def test_a_request_that_came_and_went_between_reports_leaves_nothing(tracker):
    tracker.reconcile(ROW, load("a", arrived=[1]), now_s=1)
    assert tracked_load(tracker) == (0, 0, 0)


def test_a_request_that_never_arrives_times_out(tracker):
    tracker.reconcile(ROW, load("a"), now_s=RESERVATION_TIMEOUT_S)
    assert tracked_load(tracker) == (0, 0, 0)


def test_ending_one_reservation_spares_the_blocks_that_another_shares(tracker):
    tracker.reserve(ROW, route(2, PROMPT[:40]), uncached_tokens=8, now_s=0)
    assert tracked_load(tracker) == (3, 72, 4)
    tracker.reconcile(ROW, load("a", arrived=[1]), now_s=1)
    assert tracked_load(tracker) == (1, 8, 2)


def test_a_forgotten_worker_takes_its_reservations_with_it(tracker):
    tracker.forget(ROW)
    tracker.report(ROW, Occupancy())
    assert tracked_load(tracker) == (0, 0, 0)


def test_a_request_that_is_placed_twice_is_reserved_once(tracker):
    tracker.reserve(ROW, route(1, PROMPT, choices=2), uncached_tokens=64, now_s=0)
    assert tracked_load(tracker) == (2, 64, 4)
    tracker.reconcile(ROW, load("a", arrived=[1]), now_s=1)
    assert tracked_load(tracker) == (0, 0, 0)


def test_a_placement_does_no_more_work_when_many_others_are_on_their_way(tracker):
    def calls_to_place(attempt):
        placed, profile = route(attempt, PROMPT, tenant=Tenant("search")), cProfile.Profile()
        profile.runcall(tracker.reserve, ROW, placed, uncached_tokens=64, now_s=0)
        return pstats.Stats(profile).total_calls

    calls = [calls_to_place(attempt) for attempt in range(2, 102)]
    assert calls[-1] == calls[2] and tracked_load(tracker) == (102, 101 * 64, 4)
