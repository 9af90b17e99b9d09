"""The `tokenyard replay` command."""

from pathlib import Path
from typing import Annotated

import typer

from ...protocol.errors import SetupError


def replay(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="Requests in Mooncake's format, one a line.")],
) -> None:
    """Compare routing policies on a trace, in virtual time."""
    raise SetupError(f"Cannot replay {trace} yet.")
