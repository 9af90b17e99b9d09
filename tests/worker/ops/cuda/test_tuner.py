import math

import pytest
import torch
import triton
import triton.language as tl

from tokenyard.worker.ops.cuda.tiling import Launcher, Tunable, tilings
from tokenyard.worker.ops.cuda.tuner import Tuner

DEFAULT, RIGHT, ROUNDED, WRONG = 1, 2, 4, 8  # each is quicker than the one before


@triton.jit
def _copy(out, choice, x, size, TILE: tl.constexpr):
    at = tl.arange(0, 15 if TILE == 3 else 16)  # which does not compile
    tl.store(out + at, tl.load(x + at) * (1.5 if TILE == 8 else 1.001 if TILE == 4 else 1.0))
    tl.store(choice, TILE)


@pytest.fixture
def launch(device, tmp_path, monkeypatch):
    """Launches `_copy`, and returns the tile that it ran with. Each tile's time is made up."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x, choice = torch.randn(16, device=device.place), torch.zeros(1, device=device.place)
    device.timed = []

    def time_s(work):
        work()
        device.timed.append(int(choice))
        return 1 / int(choice)

    device.time_s = time_s
    tunable = Tunable("copy", _copy, tilings("TILE", *((tile, 1, 1) for tile in (1, 2, 3, 4, 8))), ["size"])

    def run(launcher):
        launcher(tunable, lambda _: (1,), (torch.empty_like(x),), choice, x, 16)
        return int(choice)

    return run


def test_the_quickest_tiling_that_is_right_is_chosen_once_and_used_by_the_worker(device, launch):
    tuner = Tuner(device, reproducible=False, deadline_s=math.inf)
    assert launch(tuner) == launch(tuner) == launch(Launcher(tuner.chosen)) == ROUNDED
    assert device.timed == [DEFAULT, RIGHT, ROUNDED]
    assert launch(Launcher()) == DEFAULT


def test_a_reproducible_worker_takes_no_tiling_that_changes_a_bit(device, launch):
    assert launch(Tuner(device, reproducible=True, deadline_s=math.inf)) == RIGHT


def test_one_workers_choice_is_not_passed_on_to_a_reproducible_one(device, launch):
    launch(Tuner(device, reproducible=False, deadline_s=math.inf))
    assert launch(Tuner(device, reproducible=True, deadline_s=math.inf)) == RIGHT


def test_nothing_is_timed_after_the_deadline(device, launch):
    assert launch(Tuner(device, reproducible=False, deadline_s=0)) == DEFAULT
    assert device.timed == []
