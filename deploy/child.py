"""Both ends of the tie between the launcher and one of its children.

The child's standard input brings its assignment and then stays open as a lifeline: when it closes, the launcher has
died, and the child's session is ended. Its standard output carries reports of failure, and closes when it exits.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NoReturn, TypeAlias

import msgspec

from ..protocol.errors import SetupError
from . import components
from .logs import log_as
from .plan import Plan
from .sessions import end_session

Component: TypeAlias = Literal["router", "frontend", "supervisor"]


class Assignment(msgspec.Struct, frozen=True):
    component: Component
    plan: Plan
    router_address: str
    scratch: str  # a folder of its own, removed by the launcher or, failing that, on the launcher's death
    descriptors: list[int]  # of the listening sockets that it inherits


async def run_child(assignment: Assignment, on_report: Callable[[str], None], wind_down: asyncio.Event) -> int:
    """Returns the child's exit status. `wind_down` sends it SIGTERM; cancelling kills it. Either leaves nothing."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, assignment.component),  # the last is only for `ps`
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        pass_fds=assignment.descriptors,
        start_new_session=True,  # which also keeps the terminal's Ctrl-C to the launcher
    )
    assert process.stdin is not None and process.stdout is not None
    terminator = asyncio.create_task(_terminate_on(wind_down, process))
    try:
        process.stdin.write(msgspec.json.encode(assignment) + b"\n")
        async for line in process.stdout:
            on_report(msgspec.json.decode(line, type=str))
    finally:
        terminator.cancel()
        end_session(process.pid)
        status = await process.wait()
    return status


async def _terminate_on(event: asyncio.Event, process: asyncio.subprocess.Process) -> None:
    await event.wait()
    with contextlib.suppress(ProcessLookupError):
        process.terminate()


def _main() -> None:
    if not (line := sys.stdin.buffer.readline()):
        return
    assignment = msgspec.json.decode(line, type=Assignment)
    if os.fork() == 0:
        _watch_lifeline(assignment)
    reports = os.dup(1)
    # No library or grandchild may use the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    log_as(assignment.component)

    def report(failure: str) -> None:
        os.write(reports, msgspec.json.encode(failure) + b"\n")

    try:
        _run(assignment, report)
    except SetupError as error:
        report(str(error))
        sys.exit(1)


def _run(assignment: Assignment, report: Callable[[str], None]) -> None:
    sockets = [socket.socket(fileno=descriptor) for descriptor in assignment.descriptors]
    match assignment.component:
        case "router":
            components.run_router(assignment.plan, sockets[0])
        case "frontend":
            components.run_frontend(assignment.plan, assignment.router_address, sockets[0])
        case "supervisor":
            components.run_supervisor(assignment.plan, assignment.router_address, Path(assignment.scratch), report)


def _watch_lifeline(assignment: Assignment) -> NoReturn:
    """In a process, since a thread would wait on a child that is frozen, or that holds the GIL as Ray can."""
    for descriptor in (1, *assignment.descriptors):
        os.close(descriptor)
    sys.stdin.buffer.read()
    end_session(os.getsid(0))
    shutil.rmtree(assignment.scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _main()
