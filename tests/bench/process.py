"""`tokenyard bench` as a process of its own."""

import contextlib
import subprocess
import sys

# A child inherits an ignored SIGINT, as from a pytest that a shell has started in the background.
_CODE = """
import signal
from tokenyard.deploy.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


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
