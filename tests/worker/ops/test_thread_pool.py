import gc
import threading

import numba
import numpy as np
import pytest

from tests.waiting import wait_until
from tokenyard.worker.ops.cpu.thread_pool import _SLEEPERS, ThreadPool, parallel_for


@numba.njit
def add_amount(index, counts, amount):
    counts[index] += amount


@numba.njit(nogil=True)
def post_many(queue, counts, rounds):
    """Posts many jobs, and returns how many ended with a task not done exactly once."""
    faults = 0
    for turn in range(rounds):
        tasks = turn % len(counts)
        counts[:] = 0
        parallel_for(queue, add_amount, tasks, (counts, turn + 1))
        faults += (counts[:tasks] != turn + 1).any() or counts[tasks:].any()
    return faults


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_each_task_is_done_once_before_parallel_for_returns(threads):
    pool = ThreadPool(threads)
    assert post_many(pool.queue, np.zeros(70, np.int64), 100_000) == 0


@numba.njit
def meet(index, arrived):
    """A task that ends only once all the others have begun."""
    arrived[index] = 1
    while not arrived.all():
        yield_core()


yield_core = numba.types.ExternalFunction("sched_yield", numba.intc())


@numba.njit(nogil=True)
def post_meeting(queue, arrived):
    parallel_for(queue, meet, len(arrived), (arrived,))


def test_sleeping_helpers_wake_to_take_tasks():
    """These tasks end only if all three run at once."""
    pool, arrived = ThreadPool(3), np.zeros(3, np.int64)
    wait_until(lambda: pool.queue[_SLEEPERS] == 2, timeout_s=120)
    threading.Thread(target=post_meeting, args=(pool.queue, arrived), daemon=True).start()
    wait_until(arrived.all, timeout_s=120)


def test_helpers_exit_with_their_pool():
    before = set(threading.enumerate())
    pool = ThreadPool(3)
    helpers = set(threading.enumerate()) - before
    del pool
    gc.collect()
    assert len(helpers) == 2
    wait_until(lambda: not any(helper.is_alive() for helper in helpers), timeout_s=120)
