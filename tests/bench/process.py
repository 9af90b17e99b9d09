"""`tokenyard bench` as a process of its own."""

import contextlib
import subprocess
import sys

_CODE = "from tokenyard.deploy.cli import main; main()"


@contextlib.contextmanager
def bench_process(arguments, **options):
    """Runs `tokenyard bench` within the block, and ends it even if the test fails. `options` go to `Popen`."""
    command = [sys.executable, "-c", _CODE, "bench", *arguments.split()]
    with subprocess.Popen(command, **{"stdout": subprocess.PIPE} | options) as process:
        try:
            yield process
        finally:
            process.kill()
