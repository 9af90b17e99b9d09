"""Runs a check that needs torch in a child process, so that this one never imports it."""

import importlib
import subprocess
import sys

from ...protocol.errors import SetupError

_REFUSED = 3


def check_in_child(module: str, function: str, argument: str) -> None:
    """Raises the `SetupError` that the function raises. Any other failure is left for a worker to meet and report."""
    command = [sys.executable, "-P", "-m", __name__, module, function]
    child = subprocess.run(command, input=argument, capture_output=True, text=True)
    if child.returncode == _REFUSED:
        raise SetupError(child.stdout.strip())


if __name__ == "__main__":
    try:
        getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(sys.stdin.read())
    except SetupError as error:
        print(error)
        sys.exit(_REFUSED)
