"""The scorecard's command: picks the rows, has them measured, and prints the table."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ...protocol.errors import SetupError
from ..client import connect
from ..endpoints import parse_url
from ..files import check_writable
from ..interruption import StopSignals, tolerating_closed_output
from ..script import run_script
from . import samples
from .rows import ROW_GROUPS, ROWS, Row, turns
from .runs import GroupRunner, Peer
from .samples import Machine, Sample
from .table import markdown

_RESULTS_HELP = (
    "Each measurement is added to this file as it is made. The table covers all that the file holds, so start a new "
    "file when the code changes."
)


def _peer(help: str) -> Any:
    return typer.Option(metavar="URL", help=help)


def main(
    llama_f16: Annotated[str | None, _peer("llama.cpp's server, with SmolLM2-135M-Instruct in F16.")] = None,
    llama_q8: Annotated[str | None, _peer("The same in Q8_0.")] = None,
    llama_360m: Annotated[str | None, _peer("The same with SmolLM2-360M-Instruct in F16.")] = None,
    llama_granite: Annotated[str | None, _peer("The same with granite-3.1-1b-a400m-instruct in F16.")] = None,
    dynamo: Annotated[str | None, _peer("Dynamo's frontend on this machine, over mock engines.")] = None,
    dynamo_pid: Annotated[
        list[int] | None, typer.Option(metavar="PID", help="A process to charge. Default: the one that listens there.")
    ] = None,
    row: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help=f"Of {', '.join(ROWS)}. Default: all.")
    ] = None,
    runs: Annotated[int, typer.Option(min=0, metavar="N", help="0 only prints the table of --results.")] = 3,
    results: Annotated[Path | None, typer.Option(metavar="FILE", help=_RESULTS_HELP)] = None,
    simulated: Annotated[bool, typer.Option("--simulated", help="A dry run: serve with no real model.")] = False,
) -> None:
    """Measure Tokenyard beside its peers, and print a Markdown table. Keep the machine otherwise idle.

    Start the peers yourself. The command starts Tokenyard's servers, and has them take turns with the peers. A row
    whose peer is not given is skipped.

    The last column gives each rate as a share of the machine's limit, which is its memory bandwidth for one client and
    its arithmetic for a batch. In a virtual machine, a server's first runs of `batch` are slower, since the first touch
    of each page of the KV cache is slow there.
    """
    given = {
        "llama-f16": llama_f16,
        "llama-q8": llama_q8,
        "llama-360m": llama_360m,
        "llama-granite": llama_granite,
        "dynamo": dynamo,
    }
    peers = {name: Peer(url, dynamo_pid or ()) for name, url in given.items() if url}
    chosen = _choose(row)
    if results:
        check_writable(results)
    earlier = samples.read(results) if results else []
    entries: list[Sample | Machine] = []

    def keep(entry: Sample | Machine) -> None:
        entries.append(entry)
        if results:
            samples.append(results, entry)
        if isinstance(entry, Sample):
            print(f"{entry.probe}: {entry.failure or f'{entry.value:,.2f}'}", file=sys.stderr, flush=True)

    for each in chosen:
        if runs and (peer := each.missing_peer(peers)):
            print(f"Skipping {each.name}, which needs --{peer}.", file=sys.stderr)
    runnable = [each for each in chosen if not each.missing_peer(peers)]
    try:
        if runs and runnable:
            with tolerating_closed_output(), StopSignals() as signals:
                signals.run(_measure(runnable, peers, runs, simulated, keep))
    finally:  # even after a signal
        if entries or not (runs and runnable):
            print(markdown(chosen, earlier + entries, peers))
    if any(isinstance(entry, Sample) and entry.failure for entry in entries):
        raise typer.Exit(1)


def _choose(words: Sequence[str] | None) -> list[Row]:
    names = [name.strip() for word in words or ROWS for name in word.split(",")]
    for name in names:
        if name not in ROWS:
            raise SetupError(f"There is no row named {name!r}. Choose from {', '.join(ROWS)}.")
    return [row for row in ROWS.values() if row.name in names]


async def _measure(
    rows: Sequence[Row], peers: Mapping[str, Peer], runs: int, simulated: bool, keep: Callable[[Sample | Machine], None]
) -> None:
    for peer in peers.values():  # a wrong URL should not come to light after half an hour
        async with connect(parse_url(peer.url)) as client:
            await client.warm_up()
    from .. import roofline  # which loads Numba

    keep(Machine(*roofline.measure()))
    runner = GroupRunner(peers, simulated)
    for group in ROW_GROUPS:
        if probes := turns(row for row in group if row in rows):
            await runner.run_group(probes, runs, keep)


if __name__ == "__main__":
    run_script(main)
