"""Rereads a running server's settings with the same code as its start, and reads the adapters that requests name.

Each read runs in a child process. That starts in the folder in which the server was started, holds up no stream, and
can be killed halfway through a download, or when it hangs on a mount that has stopped answering.
"""

import asyncio
import contextlib
import os
import sys
from typing import TypeAlias, TypeVar

import msgspec
import psutil
from msgspec import Struct

from ...frontend.settings import FrontendSettings
from ...protocol.adapter_list import ServedAdapter
from ...protocol.errors import SetupError
from ..adapters.catalog import AdapterPlan
from ..flags.options import FleetOptions, HttpOptions, ProcessOptions, ServeOptions
from ..planning.checks import check_disaggregation, check_fleet, check_names
from ..planning.plan import Plan
from .invocation import Invocation
from .security import check_still_secure

Settings = TypeVar("Settings")

STALL_S = 30.0
"""A read that makes no progress for this long is given up. Its whole time has no limit, since it may download."""


class _ReadFrontend(Struct, frozen=True, tag=True):
    invocation: Invocation
    running: FrontendSettings

    def run(self) -> FrontendSettings:
        from ..planning.preparation import prepare_access, prepare_frontend

        options = _options_now(self.invocation)
        assert isinstance(options, HttpOptions)
        check_names(options.each_model())
        running = self.running
        settings = prepare_frontend(options, prepare_access(options), running.router_address, running.exports_workers)
        check_still_secure(running, settings)
        return settings


class _ReadPlan(Struct, frozen=True, tag=True):
    invocation: Invocation
    running: Plan
    gpus: int

    def run(self) -> Plan:
        from ..planning.preparation import prepare_workers

        options = _options_now(self.invocation)
        assert isinstance(options, FleetOptions)
        if isinstance(options, ServeOptions):
            check_disaggregation(options.each_model())
        check_fleet(options.each_model(), self.gpus)
        return prepare_workers(options.each_model(), self.gpus, self.running)


class _ReadAdapter(Struct, frozen=True, tag=True):
    name: str
    root: str
    base: str
    plan: AdapterPlan

    def run(self) -> ServedAdapter:
        from ..adapters.reading import store_adapter

        return store_adapter(self.name, self.root, self.base, self.plan)


_Task: TypeAlias = _ReadFrontend | _ReadPlan | _ReadAdapter


async def read_frontend_settings(invocation: Invocation, running: FrontendSettings) -> FrontendSettings:
    """A frontend's settings, as the files have them now. Raises `SetupError` if it cannot change to them."""
    return await _in_child(_ReadFrontend(invocation, running), invocation.folder, FrontendSettings)


async def read_plan(invocation: Invocation, running: Plan, gpus: int) -> Plan:
    """The supervisor's plan, as the files have it now. On one machine it downloads weights. Raises `SetupError`."""
    return await _in_child(_ReadPlan(invocation, running, gpus), invocation.folder, Plan)


async def read_adapter(folder: str, name: str, root: str, base: str, plan: AdapterPlan) -> ServedAdapter:
    """Does `store_adapter`, with `folder` as the current one. Raises `SetupError`."""
    return await _in_child(_ReadAdapter(name, root, base, plan), folder, ServedAdapter)


async def _in_child(task: _Task, folder: str, result_type: type[Settings]) -> Settings:
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, cwd=folder
        )
    except OSError as error:
        raise SetupError(f"Cannot read from the server's folder, {folder}: {error.strerror}.") from error
    try:
        output = await _output_unless_stalled(process, msgspec.json.encode(task))
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    try:
        result: Settings | str = msgspec.json.decode(output, type=result_type | str)
    except msgspec.DecodeError:
        raise SetupError(f"Reading the files ended with status {process.returncode}. The log says why.") from None
    if isinstance(result, str):
        raise SetupError(result)
    return result


async def _output_unless_stalled(process: asyncio.subprocess.Process, task: bytes) -> bytes:
    """Sends a child its task, and waits for its output. Raises `SetupError` if the child stalls."""
    exchange, activity = asyncio.create_task(process.communicate(task)), None
    try:
        while not (await asyncio.wait([exchange], timeout=STALL_S))[0]:
            before, activity = activity, _activity(process.pid)
            if activity == before:
                raise SetupError(
                    f"Reading the files made no progress for {STALL_S:g} s. Check that the mounts which hold the "
                    "config, the models and the adapters still answer."
                )
        return exchange.result()[0]
    finally:
        exchange.cancel()


def _activity(pid: int) -> list[object]:
    """Counters that change whenever a process or one of its descendants computes, or wakes from a wait."""
    counters: list[object] = []
    with contextlib.suppress(psutil.Error):  # one of them has just ended
        for each in (root := psutil.Process(pid)), *root.children(recursive=True):
            counters += each.cpu_times(), each.num_ctx_switches()
    return counters


def _options_now(invocation: Invocation) -> ProcessOptions:
    from ..cli import parse_server_line

    invocation.check_fixed(options := parse_server_line(invocation.words))
    invocation.check_names_model(options)
    return options


def _main() -> None:
    """Reads a task from standard input, and writes its result or the message of its `SetupError`."""
    task: _Task = msgspec.json.decode(sys.stdin.buffer.read(), type=_Task)
    result: FrontendSettings | Plan | ServedAdapter | str
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # so that no library prints into the result
        try:
            result = task.run()
        except SetupError as error:
            result = str(error).encode(errors="backslashreplace").decode()
        output.write(msgspec.json.encode(result))


if __name__ == "__main__":
    _main()
