"""How CPU workers divide a machine's memory, with real processes that hold some."""

import subprocess
import sys

import psutil
import pytest

from tokenyard.worker.machine import held_bytes
from tokenyard.worker.ops.cpu import device

MIB = 2**20
HELD_BYTES = 200 * MIB
FREE_BYTES = 100 * MIB
HOLD = f"held = b'x' * {HELD_BYTES}; print(flush=True); input()"
MEASURE = f"""
import psutil
from tokenyard.deploy.supervisor import memory_share as module
module.available_bytes = lambda: {FREE_BYTES}
print(*module.memory_share(2), module.held_bytes(psutil.Process()))
"""


@pytest.mark.parametrize(("title", "counted"), [("ray::Rank.lead", True), ("ray::IDLE", False)])
def test_a_share_is_of_the_free_memory_and_that_which_the_nodes_other_ranks_hold(title, counted):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([title, "-c", HOLD], executable=sys.executable, **pipes) as sibling:
        sibling.stdout.readline()
        others = held_bytes(psutil.Process(sibling.pid))
        total, withheld, own = map(int, subprocess.check_output([sys.executable, "-c", MEASURE]).split())
        sibling.communicate(b"\n")
    assert others > HELD_BYTES
    assert total == pytest.approx((FREE_BYTES + own + others * counted) / 2, abs=2 * MIB)
    assert withheld == pytest.approx(total - own - FREE_BYTES if counted else 0, abs=2 * MIB)


@pytest.mark.parametrize(("available_mib", "free_mib"), [(1000, 900), (300, 300)])
def test_a_worker_may_take_what_is_left_of_its_share_if_that_is_free(monkeypatch, available_mib, free_mib):
    monkeypatch.setattr(device, "available_bytes", lambda: available_mib * MIB)
    monkeypatch.setattr(device, "held_bytes", lambda _: 100 * MIB)
    assert device.CpuDevice(colocated_workers=4, share_bytes=1000 * MIB).free_bytes() == free_mib * MIB
