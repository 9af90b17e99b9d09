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


class Sight(NamedTuple):
    pools: dict[str, list[Worker]]  # by model, those with no worker included
    as_json: Any

    @property
    def serves_every_model(self) -> bool:
        return all(any(worker.state == "ready" for worker in pool) for pool in self.pools.values())


def show(server: Server, as_json: bool) -> bool:
    """Returns whether every model has a ready worker."""
    sight = asyncio.run(_look(server))
    if as_json:
        print(json.dumps(sight.as_json))
    else:
        _console().print(_picture(sight))
    return sight.serves_every_model


def watch_fleet(server: Server, as_json: bool) -> None:
    """Until Ctrl-C. It outlasts a restart of the server."""
    console = _console()
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            for sight in _sights(server):
                print(json.dumps(sight.as_json if isinstance(sight, Sight) else {"error": str(sight)}), flush=True)
        elif console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                for sight in _sights(server):
                    live.update(_picture(sight), refresh=True)
        else:
            for sight in _sights(server):
                console.print(_picture(sight), "")


def _console() -> Console:
    """A pipe has no width, so nothing is cut short there."""
    return Console() if Console().is_terminal else Console(width=10_000)


def _sights(server: Server) -> Iterator[Sight | NoAnswer]:
    while True:
        try:
            yield asyncio.run(_look(server))
        except NoAnswer as error:
            yield error
        time.sleep(WATCH_S)


async def _look(server: Server) -> Sight:
    pools: dict[str, list[Worker]] = {model.id: [] for model in await server.models()}
    fleet, as_json = await server.fleet()
    for worker in sorted(fleet.workers, key=lambda worker: (worker.role, worker.id)):
        pools.setdefault(worker.model, []).append(worker)
    return Sight(pools, as_json)


def _picture(sight: Sight | NoAnswer) -> RenderableType:
    """Everything is `Text`, in which rich looks for no markup."""
    if isinstance(sight, NoAnswer):
        return Text(str(sight), "red")
    parts: list[RenderableType] = []
    for model, pool in sight.pools.items():
        parts += [Text(), _heading(model, pool), *([_table(pool)] if pool else [])]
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


def _share(blocks: int, total: int) -> Text:
    return Text(f"{blocks / total:.1%}" if total else "-")
