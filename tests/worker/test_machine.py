import importlib
import os
import re

import pytest

from tokenyard.protocol.errors import SetupError
from tokenyard.worker import machine
from tokenyard.worker.ops.cpu import jit


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    return tmp_path


@pytest.mark.parametrize(("quota", "cores"), [("150000 100000", 2), ("max 100000", 64), ("9900000 100000", 64)])
def test_a_containers_quota_bounds_the_cores(cgroup, quota, cores):
    (cgroup / "cpu.max").write_text(f"{quota}\n")
    assert machine.usable_cores() == cores


def test_a_containers_limit_bounds_the_memory(cgroup):
    assert machine.available_bytes() > 3000
    (cgroup / "memory.max").write_text("3000\n")
    (cgroup / "memory.stat").write_text("anon 1000\nfile 1900\n")
    assert machine.available_bytes() == 2000


def test_a_kernel_cache_that_cannot_be_made_says_where_to_put_it(tmp_path, monkeypatch):
    (blocked := tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(blocked))
    with pytest.raises(SetupError, match=f"{re.escape(str(blocked))}.* Set NUMBA_CACHE_DIR"):
        importlib.reload(jit)
