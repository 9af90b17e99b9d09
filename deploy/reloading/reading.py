"""Reads a running server's settings again, by the very steps of its start.

That happens in a child process, which starts in the server's first folder, holds up no stream, and can be killed
halfway through a download.
"""

import asyncio
import contextlib
import os
import sys
from typing import TypeVar

import msgspec
from msgspec import Struct

from ...frontend.settings import FrontendSettings
from ...protocol.errors import SetupError
from ..checks import check_disaggregation, check_fleet, check_names
from ..options import FleetOptions, HttpOptions, ProcessOptions, ServeOptions
from ..plan import Plan
from .invocation import Invocation

Settings = TypeVar("Settings")


class _ReadFrontend(Struct, frozen=True, tag=True):
    invocation: Invocation
    running: FrontendSettings

    def run(self, options: ProcessOptions) -> FrontendSettings:
        from ..preparation import prepare_access, prepare_frontend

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

    def run(self, options: ProcessOptions) -> Plan:
        from ..preparation import prepare_workers

        assert isinstance(options, FleetOptions)
        if isinstance(options, ServeOptions):
            check_disaggregation(options.each_model())
        check_fleet(options.each_model(), self.gpus)
        return prepare_workers(options.each_model(), self.gpus, self.running)


async def read_frontend_settings(invocation: Invocation, running: FrontendSettings) -> FrontendSettings:
    """What a frontend's settings have become. Raises `SetupError` if it cannot change to them."""
    return await _in_child(_ReadFrontend(invocation, running), FrontendSettings)


async def read_plan(invocation: Invocation, running: Plan, gpus: int) -> Plan:
    """What the supervisor's plan has become. On one machine this downloads new weights. Raises `SetupError`."""
    return await _in_child(_ReadPlan(invocation, running, gpus), Plan)


def check_still_secure(running: FrontendSettings, new: FrontendSettings) -> None:
    """Refuses to drop the last API key, as a file that is half written would, and to turn TLS on or off."""
    if _has_keys(running) and not _has_keys(new):
        raise SetupError("No API key is left, so anyone could use the server. Give it a key, or restart it with none.")
    if (running.tls is None) != (new.tls is None):
        raise SetupError("--ssl-certfile cannot be added or removed while it runs. Undo that, or restart it.")


def _has_keys(settings: FrontendSettings) -> bool:
    return bool(settings.access.api_keys or settings.access.named_keys)


async def _in_child(task: _ReadFrontend | _ReadPlan, result_type: type[Settings]) -> Settings:
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, cwd=task.invocation.folder
        )
    except OSError as error:
        raise SetupError(f"Cannot read the config from {task.invocation.folder}: {error.strerror}.") from error
    try:
        output, _ = await process.communicate(msgspec.json.encode(task))
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    try:
        result: Settings | str = msgspec.json.decode(output, type=result_type | str)
    except msgspec.DecodeError:
        raise SetupError(f"Reading the config ended with status {process.returncode}. The log says why.") from None
    if isinstance(result, str):
        raise SetupError(result)
    return result


def _main() -> None:
    """Reads a task from standard input, and writes its result or the message of its `SetupError`."""
    from ..cli import parse_server_line

    task: _ReadFrontend | _ReadPlan = msgspec.json.decode(sys.stdin.buffer.read(), type=_ReadFrontend | _ReadPlan)
    result: FrontendSettings | Plan | str
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # so that no library prints into the result
        try:
            options = parse_server_line(task.invocation.words)
            task.invocation.check_fixed(options)
            result = task.run(options)
        except SetupError as error:
            result = str(error).encode(errors="backslashreplace").decode()
        output.write(msgspec.json.encode(result))


if __name__ == "__main__":
    _main()
