"""`tokenyard bench` as a process of its own."""

import contextlib
import subprocess
import sys

_CODE = "from tokenyard.deploy.cli import main; main()"


@contextlib.contextmanager
def bench_process(arguments):
    """It does not outlive a test that fails."""
    with subprocess.Popen(
        [sys.executable, "-c", _CODE, "bench", *arguments.split()], stdout=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.kill()
