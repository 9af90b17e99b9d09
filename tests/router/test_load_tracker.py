import pytest

from tests.router.messages import blocks_of, hello, load, route
from tokenyard.protocol.routing import Occupancy
from tokenyard.router.load_tracker import BOOKING_TIMEOUT_S, LoadTracker
from tokenyard.router.table import WorkerTable

PROMPT = range(64)
ROW = 0


class OpenBook(LoadTracker):
    def __init__(self):
        self.table = WorkerTable()
        self.table.seat(hello("a").worker)
        super().__init__(self.table)


@pytest.fixture
def book():
    """Attempt 1, two choices of a four-block prompt, has just been placed on an idle worker."""
    book = OpenBook()
    book.report(ROW, Occupancy())
    book.book(ROW, route(1, PROMPT, choices=2), uncached_tokens=64, now_s=0)
    return book


def standing(book):
    """The worker's requests, its queued tokens, and the blocks of the prompt that are booked on it."""
    return book.table.requests[ROW], book.table.queued_tokens[ROW], book.match(blocks_of(PROMPT))[ROW]


def test_a_placement_books_load_and_blocks_at_once(book):
    assert standing(book) == (2, 64, 4)


def test_a_booking_adds_to_a_report_that_does_not_know_of_it(book):
    book.settle(ROW, load("a", running=3, waiting=1, queued_tokens=10, arrived=[7]), now_s=1)
    assert standing(book) == (6, 74, 4)


@pytest.mark.parametrize("arrived", [[1], []], ids=["told of the arrival", "that message was lost"])
def test_a_request_that_has_arrived_counts_once_and_keeps_its_blocks(book, arrived):
    book.settle(ROW, load("a", running=2, queued_tokens=48, arrived=arrived, prefilling=[1]), now_s=1)
    assert standing(book) == (2, 48, 4)


def test_blocks_stay_booked_until_the_prefill_ends_however_long_it_takes(book):
    book.settle(ROW, load("a", running=2, arrived=[1], prefilling=[1]), now_s=1)
    book.settle(ROW, load("a", running=2, prefilling=[1]), now_s=10 * BOOKING_TIMEOUT_S)
    assert standing(book) == (2, 0, 4)
    book.settle(ROW, load("a", running=2), now_s=11 * BOOKING_TIMEOUT_S)
    assert standing(book) == (2, 0, 0)


def test_a_request_that_came_and_went_between_reports_leaves_nothing(book):
    book.settle(ROW, load("a", arrived=[1]), now_s=1)
    assert standing(book) == (0, 0, 0)


def test_a_request_that_never_arrives_times_out(book):
    book.settle(ROW, load("a"), now_s=BOOKING_TIMEOUT_S)
    assert standing(book) == (0, 0, 0)


def test_ending_one_booking_spares_the_blocks_that_another_shares(book):
    book.book(ROW, route(2, PROMPT[:40]), uncached_tokens=8, now_s=0)
    assert standing(book) == (3, 72, 4)
    book.settle(ROW, load("a", arrived=[1]), now_s=1)
    assert standing(book) == (1, 8, 2)


def test_a_forgotten_worker_takes_its_bookings_with_it(book):
    book.forget(ROW)
    book.report(ROW, Occupancy())
    assert standing(book) == (0, 0, 0)


def test_a_request_that_is_placed_twice_is_booked_once(book):
    book.book(ROW, route(1, PROMPT, choices=2), uncached_tokens=64, now_s=0)
    assert standing(book) == (2, 64, 4)
    book.settle(ROW, load("a", arrived=[1]), now_s=1)
    assert standing(book) == (0, 0, 0)
