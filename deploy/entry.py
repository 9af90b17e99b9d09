"""Where the `tokenyard` program starts. It imports nothing slow until Ctrl-C can no longer print a traceback."""

import signal
import sys


def main() -> None:
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    from . import cli

    try:
        signal.signal(signal.SIGINT, handler)
        cli.main()
    except KeyboardInterrupt:  # Typer catches it too, but only once it has built the commands
        sys.exit(128 + signal.SIGINT)
