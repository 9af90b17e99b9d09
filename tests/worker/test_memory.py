"""What a worker's process takes, as the system counts it: mapped files included."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.startup import start_engine


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def growth(small, large, quantize):
    """How much starting the large model adds to the process's peak memory, and to what stays.

    The small model starts first, to bring in the libraries and the kernels.
    """
    start_engine(EngineSettings(small, dtype="bfloat16", quantize=quantize), rendezvous=None)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    engine = start_engine(EngineSettings(large, quantize=quantize, kv_cache_memory_bytes=1 << 30), rendezvous=None)
    assert engine.limits.blocks * engine.block_bytes > 1e9
    return status_bytes("VmHWM") - before, status_bytes("VmRSS") - before


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "weight_bytes"), [("none", 2), ("int8", 1 + 2 / 32)])
def test_a_worker_holds_one_copy_of_the_weights_and_none_of_its_unused_kv_cache(tiny, smollm2, quantize, weight_bytes):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peak, settled = process.submit(growth, str(tiny), str(smollm2), quantize).result()
    one_copy = Checkpoint(smollm2).parameters * weight_bytes
    assert one_copy * 0.95 < settled < one_copy + 40e6
    assert peak < one_copy + 120e6
