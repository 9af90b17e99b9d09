"""The `tokenyard bench` command."""

import functools
from typing import Any

from .options import BenchOptions


@functools.wraps(BenchOptions, assigned=("__doc__",), updated=())  # Typer takes the fields for the parameters
def bench(**flags: Any) -> None:
    from .command import run  # every command imports this module, and only this one needs an HTTP client

    run(BenchOptions(**flags))
