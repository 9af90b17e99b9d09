"""The child processes in which a running server reads files."""

import os

import psutil
import pytest

from tests.adapters import write_adapter
from tests.waiting import until
from tokenyard.deploy.adapters.catalog import AdapterPlan
from tokenyard.deploy.reloading import reading
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.peft import CONFIG_FILE


@pytest.mark.anyio
async def test_a_read_that_stalls_is_given_up_and_one_that_is_only_slow_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(reading, "STALL_S", 0.5)  # less than a child takes to start
    healthy, stalled, plan = tmp_path / "healthy", tmp_path / "stalled", AdapterPlan(bases={"base": None})
    write_adapter(healthy)
    write_adapter(stalled)
    (stalled / CONFIG_FILE).unlink()
    os.mkfifo(stalled / CONFIG_FILE)  # opening it waits for good, as on a mount whose server has gone
    others = set(psutil.Process().children())
    with pytest.raises(SetupError, match=r"no progress for 0\.5 s"):
        await reading.read_adapter(str(tmp_path), "a", str(stalled), "base", plan)
    await until(lambda: set(psutil.Process().children()) <= others)
    assert (await reading.read_adapter(str(tmp_path), "a", str(healthy), "base", plan)).name == "a"
