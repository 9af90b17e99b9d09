"""The scorecard's results file. It gains a line for each measurement, so that a table can be built up in parts."""

from pathlib import Path

import msgspec

from ...protocol.checkpoint import read_text
from ...protocol.errors import SetupError
from .rows import Probe


class Sample(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """One measurement of one probe. It has either a value or the cause of its failure."""

    probe: Probe
    run: int  # only samples of one run are compared
    value: float | None = None
    demand_per_s: float | None = None  # the bytes or the arithmetic that a rate implies
    simulated: bool = False
    failure: str | None = None
    gap_p99_ms: float | None = None  # between a stream's tokens, in the run that gave a rate


class Machine(msgspec.Struct, frozen=True, tag=True):
    """One reading of the machine's memory bandwidth and peak arithmetic."""

    bytes_per_s: float
    flops_per_s: float


def read(path: Path) -> list[Sample | Machine]:
    try:
        return msgspec.json.Decoder(Sample | Machine).decode_lines(read_text(path)) if path.exists() else []
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} does not hold this command's results ({error}). Name another file.") from error


def append(path: Path, entry: Sample | Machine) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(entry) + b"\n")
