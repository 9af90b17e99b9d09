"""`tokenyard status`: the fleet as a table."""

import asyncio
import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ...protocol.routing import State
from .remote import NoAnswer, Server, Worker
from .terminal import one_line

WATCH_S = 1.0

_COLOURS: dict[State, str] = {"starting": "yellow", "ready": "green", "draining": "magenta"}
_WORDS = ("WORKER", "ROLE", "STATE", "HOST")
_NUMBERS = ("RUN", "WAIT", "KV USE", "CACHED", "FETCHED")


class FleetView(NamedTuple):
    """The fleet as the server reported it at one moment."""

    pools: dict[str, list[Worker]]  # by model, those with no worker included
    as_json: Any

    @property
    def serves_every_model(self) -> bool:
        return all(any(worker.state == "ready" for worker in pool) for pool in self.pools.values())


def show(server: Server, as_json: bool) -> bool:
    """Prints the fleet once, and returns whether every model has a ready worker."""
    view = asyncio.run(_read_fleet(server))
    if as_json:
        print(json.dumps(view.as_json))
    else:
        _console().print(_render(view))
    return view.serves_every_model


def watch_fleet(server: Server, as_json: bool) -> None:
    """Prints the fleet every second until Ctrl-C, and keeps going through a restart of the server."""
    console = _console()
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            for view in _poll(server):
                print(json.dumps(view.as_json if isinstance(view, FleetView) else {"error": str(view)}), flush=True)
        elif console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                for view in _poll(server):
                    live.update(_render(view), refresh=True)
        else:
            for view in _poll(server):
                console.print(_render(view), "")


def _console() -> Console:
    """A console for standard output. In a pipe it is very wide, so that no cell is cut short."""
    return Console() if Console().is_terminal else Console(width=10_000)


def _poll(server: Server) -> Iterator[FleetView | NoAnswer]:
    while True:
        try:
            yield asyncio.run(_read_fleet(server))
        except NoAnswer as error:
            yield error
        time.sleep(WATCH_S)


async def _read_fleet(server: Server) -> FleetView:
    pools: dict[str, list[Worker]] = {model.id: [] for model in await server.models()}
    fleet, as_json = await server.fleet()
    for worker in sorted(fleet.workers, key=lambda worker: (worker.role, worker.id)):
        pools.setdefault(worker.model, []).append(worker)
    return FleetView(pools, as_json)


def _render(view: FleetView | NoAnswer) -> RenderableType:
    """Renders each model's heading and table. Every cell is a `Text`, in which rich looks for no markup."""
    if isinstance(view, NoAnswer):
        return Text(str(view), "red")
    parts: list[RenderableType] = []
    for model, pool in view.pools.items():
        parts += [Text(), _heading(model, pool), *([_table(pool)] if pool else [])]
        parts += [_fallbacks(worker) for worker in pool if worker.fallbacks]
    return Group(*parts[1:])


def _heading(model: str, pool: list[Worker]) -> Text:
    ready = sum(worker.state == "ready" for worker in pool)
    running, waiting = sum(worker.running for worker in pool), sum(worker.waiting for worker in pool)
    return Text.assemble(
        (one_line(model), "bold"),
        " (simulated): " if any(worker.simulated for worker in pool) else ": ",
        (f"{ready} of {len(pool)} ready" if pool else "no workers", "green" if ready else "red"),
        f", {running} running, {waiting} waiting" if pool else "",
    )


def _table(pool: list[Worker]) -> Table:
    words = (Column(name, overflow="fold", no_wrap=name != "HOST") for name in _WORDS)  # an id is there to be copied
    numbers = (Column(name, justify="right", no_wrap=True) for name in _NUMBERS)
    table = Table(*words, *numbers, box=None, header_style="dim", pad_edge=False)
    for worker in pool:
        table.add_row(
            Text(one_line(worker.id)),
            Text(worker.role),
            Text(worker.state, _COLOURS[worker.state]),
            Text(one_line(worker.host)),
            Text(str(worker.running)),
            Text(str(worker.waiting), "yellow" if worker.waiting else ""),
            _share(worker.blocks_in_use, worker.blocks_total),
            _share(worker.blocks_cached, worker.blocks_total),
            Text(str(worker.blocks_fetched)),
        )
    return table


def _fallbacks(worker: Worker) -> Text:
    return Text(one_line(f"{worker.id} falls back to plain torch for {', '.join(worker.fallbacks)}"), "yellow")


def _share(blocks: int, total: int) -> Text:
    return Text(f"{blocks / total:.1%}" if total else "-")
