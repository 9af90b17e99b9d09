import gc
import threading

import numba
import numpy as np
import pytest

from tests.waiting import wait_until
from tokenyard.worker.ops.cpu.thread_pool import _SLEEPERS, ThreadPool, spread


@numba.njit
def tally(index, counts, amount):
    counts[index] += amount


@numba.njit(nogil=True)
def post_many(board, counts, rounds):
    """How many rounds ended with a task not done exactly once."""
    faults = 0
    for turn in range(rounds):
        tasks = turn % len(counts)
        counts[:] = 0
        spread(board, tally, tasks, (counts, turn + 1))
        faults += (counts[:tasks] != turn + 1).any() or counts[tasks:].any()
    return faults


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_each_task_is_done_once_before_spread_returns(threads):
    team = ThreadPool(threads)
    assert post_many(team.board, np.zeros(70, np.int64), 100_000) == 0


@numba.njit
def meet(index, arrived):
    arrived[index] = 1
    while not arrived.all():
        yield_core()


yield_core = numba.types.ExternalFunction("sched_yield", numba.intc())


@numba.njit(nogil=True)
def post_meeting(board, arrived):
    spread(board, meet, len(arrived), (arrived,))


def test_sleeping_helpers_wake_to_take_tasks():
    """These tasks end only if all three run at once."""
    team, arrived = ThreadPool(3), np.zeros(3, np.int64)
    wait_until(lambda: team.board[_SLEEPERS] == 2, timeout_s=120)
    threading.Thread(target=post_meeting, args=(team.board, arrived), daemon=True).start()
    wait_until(arrived.all, timeout_s=120)


def test_helpers_leave_with_their_team():
    before = set(threading.enumerate())
    team = ThreadPool(3)
    helpers = set(threading.enumerate()) - before
    del team
    gc.collect()
    assert len(helpers) == 2
    wait_until(lambda: not any(helper.is_alive() for helper in helpers), timeout_s=120)
