"""Runs the parts that are asked for, and prints each figure beside its target."""

import asyncio
import enum
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from ...deploy.flags.options import DEFAULT_MODEL
from ...deploy.planning.download import find_model
from ...protocol.errors import SetupError
from ...protocol.secret import new_secret, use_secret
from ..script import run_script
from .handover import measure_handover
from .tiers import measure_tiers
from .wire import measure_wire


class Part(enum.StrEnum):
    HANDOVER = "handover"
    WIRE = "wire"
    TIERS = "tiers"


def main(
    parts: Annotated[list[Part] | None, typer.Argument(help="Default: all three.")] = None,
    model: Annotated[str, typer.Option(help="A name on the Hub, or a folder.")] = DEFAULT_MODEL,
    runs: Annotated[int, typer.Option(min=1, help="The handovers of each kind.")] = 5,
    disk_path: Annotated[Path, typer.Option(help="Where the disk tier's temporary folder goes.")] = Path(),
) -> None:
    """Each time is a median."""
    parts = parts or list(Part)
    if not disk_path.is_dir():
        raise SetupError(f"--disk-path is {disk_path}, which is not a folder.")
    use_secret(new_secret())  # as in any real fleet, so that KV is encrypted
    if Part.HANDOVER in parts:
        print(asyncio.run(measure_handover(find_model(model, None, weights=True), runs)))
    if Part.WIRE in parts:
        for encrypted in True, False:
            print(asyncio.run(measure_wire(encrypted, runs)))
    if Part.TIERS in parts:
        with tempfile.TemporaryDirectory(dir=disk_path) as folder:
            for tier_folder in None, Path(folder):
                print(asyncio.run(measure_tiers(find_model(model, None, weights=True), tier_folder)))


if __name__ == "__main__":
    run_script(main)
