"""Shows that no request hurts the others: `python -m tokenyard.bench.isolation [CASE]...`.

It starts its own servers on loopback, and exits with 1 if any case misses the targets.
"""

import asyncio
import contextlib
import fnmatch
import shlex
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

import aiohttp
import msgspec
import typer

from ...protocol.errors import SetupError
from ..processes import listeners
from ..script import run_script
from ..serving import START_TIMEOUT_S, serving
from .cases import CODER, GENERATOR, VISION_MODEL, Case
from .fields import large_fields
from .trial import MAX_GAP_S, MAX_GROWTH_BYTES, READ_TIMEOUT_S, Outcome, Trials
from .worst import worst_cases

MAX_FILLED_BYTES = 256 * 2**20
"""A folder is filled only if it has less room than this, so that no real disk is."""


def main(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[CASE]...", help="Names, or patterns such as chat.*")
    ] = None,
    real: Annotated[bool, typer.Option(help="Run the model, and not the simulated engine.")] = False,
    long_prompt: Annotated[int, typer.Option(min=1, help="In tokens.")] = 8000,
    long_answer: Annotated[int, typer.Option(min=1, help="In tokens.")] = 2000,
    flags: Annotated[str, typer.Option(help="More flags for `tokenyard serve`.")] = "",
    small_folder: Annotated[Path | None, typer.Option(help="A small file system, to be filled.")] = None,
) -> None:
    """Prints another stream's longest gap and the frontend's growth, for each large request and each fault."""
    cases = worst_cases(long_prompt, long_answer) | large_fields()
    matches = {pattern: fnmatch.filter(cases, pattern) for pattern in names or ["*"]}
    if unknown := [pattern for pattern, found in matches.items() if not found]:
        raise SetupError(f"No case matches {unknown[0]!r}. The cases are: {', '.join(cases)}.")
    if small_folder and not (small_folder.is_dir() and shutil.disk_usage(small_folder).free <= MAX_FILLED_BYTES):
        raise SetupError(f"--small-folder must be a folder with at most {MAX_FILLED_BYTES} bytes free.")
    cases = {name: cases[name] for found in matches.values() for name in found}
    if small_folder is None and "fault.full-folder" in cases:
        del cases["fault.full-folder"]
        print("fault.full-folder is left out, since it needs --small-folder.")
    engine = "torch" if real else "simulated"
    print(f"{GENERATOR} on the {engine} engine. Targets: {1000 * MAX_GAP_S:.0f} ms, {MAX_GROWTH_BYTES / 1e6:.0f} MB.")
    print(f"{'Case':<36}{'Gap, ms':>9}{'Growth, MB':>12}{'CPU, s':>8}{'Answer, MB':>12}")
    if not asyncio.run(_run(cases, engine, shlex.split(flags), small_folder)):
        sys.exit(1)


async def _run(cases: dict[str, Case], engine: str, flags: Sequence[str], small_folder: Path | None) -> bool:
    """Runs the cases, and returns whether all passed.

    The worst cases, the faults and the large fields each get a new server, so that one kind's memory does not count
    against another.
    """
    by_server: dict[str, dict[str, Case]] = defaultdict(dict)
    for name, case in cases.items():
        kind = name.partition(".")[0]
        by_server[kind if kind in ("worst", "fault") else "fields"][name] = case
    passed = True
    for kind, chosen in by_server.items():
        parent = small_folder if small_folder and kind == "fault" else "/tmp"
        with tempfile.TemporaryDirectory(prefix="", dir=parent) as folder:  # Ray's sockets need a short path
            async with _server(list(chosen.values()), engine, flags, Path(folder), kind == "fault") as trials:
                for name, case in chosen.items():
                    _cause_fault(case, Path(folder))
                    passed &= _report(name, await trials.run(case))
    return passed


@contextlib.asynccontextmanager
async def _server(
    cases: Sequence[Case], engine: str, flags: Sequence[str], folder: Path, faulty: bool
) -> AsyncIterator[Trials]:
    """Serves the models that the cases need, with its temporary files in `folder`.

    A server that is to meet faults has two frontends, which share their metrics, and logs to a pipe.
    """
    engines = {GENERATOR: engine, CODER: "simulated", VISION_MODEL: "simulated"}
    names = dict.fromkeys([GENERATOR, *(case.model for case in cases)])
    models = [{"model": name, "engine": engines.get(name, "torch")} for name in names]
    (config := folder / "models.yaml").write_bytes(msgspec.json.encode({"models": models}))
    arguments = ["--config", str(config), "--frontends", "2" if faulty else "1", *flags]
    timeout = aiohttp.ClientTimeout(sock_read=READ_TIMEOUT_S)
    async with (
        serving(arguments, {"RAY_TMPDIR": str(folder)}, log_to_pipe=faulty) as started,
        aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(force_close=True)) as http,
    ):
        async with asyncio.timeout(START_TIMEOUT_S):
            while not await _is_healthy(http, started.url):
                await asyncio.sleep(0.1)
        yield Trials(http, started.url, listeners(started.url))


async def _is_healthy(http: aiohttp.ClientSession, url: str) -> bool:
    async with http.get(f"{url}/health") as response:
        return response.status == HTTPStatus.OK


def _cause_fault(case: Case, folder: Path) -> None:
    """Causes the case's fault, if it has one. An unread log needs no action: the case's requests fill the pipe."""
    if case.fault == "full folder":
        with contextlib.suppress(OSError):
            (folder / "filler").write_bytes(bytes(MAX_FILLED_BYTES))
    elif case.fault == "cleaned folder":
        for path in folder.iterdir():
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def _report(name: str, outcome: Outcome) -> bool:
    figures = f"{1000 * outcome.longest_gap_s:9.0f}{outcome.growth_bytes / 1e6:12.0f}{outcome.cpu_s:8.1f}"
    verdict = "" if outcome.passed else f"  FAILED {outcome.flaw or ''}"
    print(f"{name:<36}{figures}{outcome.answer_bytes / 1e6:12.1f}{verdict}", flush=True)
    return outcome.passed


if __name__ == "__main__":
    run_script(main)
