import re
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_benchmark_times_steps_of_the_real_engine():
    pytest.importorskip("triton")
    # In a process of its own, since it turns Triton's launches off.
    command = [sys.executable, "-m", "tokenyard.bench.host_time", "--rows", "3", "--steps", "20", "--rounds", "2"]
    printed = subprocess.check_output(command, text=True)
    assert float(re.fullmatch(r"(\S+) ms for a step of 3 rows .*\n", printed)[1]) > 0
