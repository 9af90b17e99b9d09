"""Runs the measurements that are started with `python -m`."""

import sys
from collections.abc import Callable

import typer

from ..protocol.errors import SetupError
from .stream import RequestError


def run_script(main: Callable[..., None]) -> None:
    """Runs `main`, whose parameters are the flags. A mistake or a failed request prints one line."""
    try:
        typer.run(main)
    except (SetupError, RequestError) as error:
        sys.exit(f"Error: {error}")
