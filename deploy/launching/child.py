"""Runs a job in a child process: `run_child` is the launcher's side, and `_main` is the child's.

The child reads its job from standard input, a socket that then stays open. A watcher process, forked from the child,
waits on it. When the launcher writes to it or dies, the watcher kills the child's session and removes its files.
So the launcher may be killed at any moment, even halfway through a stop. The child's standard output carries reports of
failure and the job as each reload leaves it, and closes when the child exits.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec

from ...protocol.errors import SetupError
from ...protocol.log_stream import lost_lines
from ...protocol.secret import use_secret
from ...protocol.shared_counters import SharedCounters
from ..logs import LogStyle, log_as
from .jobs import Job, JobContext, has_remote_processes, kind_of, name_of
from .sessions import end_session

REMOTE_STOP_S = 10.0
"""How long a child gets to end its processes on other machines."""

CLEANUP_S = 10.0
"""How long a child's watcher gets to clean up, before the launcher does that itself."""


class ChildSpec(msgspec.Struct, frozen=True):
    """Everything that the launcher sends to a new child: its job, its folder, its descriptors and the secret."""

    job: Job
    logs: LogStyle
    scratch: str | None  # a folder that is removed with this child
    counters: int  # the descriptor of the `SharedCounters`, which it inherits
    descriptors: list[int]  # of the listening sockets that it inherits
    secret: str | None

    def __repr__(self) -> str:
        return f"ChildSpec({name_of(self.job)})"


async def run_child(spec: ChildSpec, on_report: Callable[[str | Job], None], wind_down: asyncio.Event) -> int:
    """Runs a child process to its end, and returns its exit status.

    Setting `wind_down` sends the child SIGTERM, and cancelling this coroutine kills it. Neither leaves a process or a
    file behind.
    """
    # Not a pipe of asyncio's, which it closes when the child exits. This one must also show when the watcher does.
    ours, theirs = socket.socketpair()
    from_watcher, to_watcher = await asyncio.open_connection(sock=ours)
    with contextlib.closing(to_watcher):
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__, kind_of(spec.job)),  # the last is only for `ps`
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.PIPE,
                limit=sys.maxsize // 2,  # of a line, which may hold every key
                pass_fds=[spec.counters, *spec.descriptors],
                start_new_session=True,  # which also keeps the terminal's Ctrl-C to the launcher
            )
        assert process.stdout is not None
        terminator = asyncio.create_task(_terminate_on(wind_down, process))
        try:
            to_watcher.write(msgspec.json.encode(spec) + b"\n")
            async for line in process.stdout:
                if line.endswith(b"\n"):  # or the child died as it wrote
                    on_report(msgspec.json.decode(line, type=str | Job))
        finally:
            terminator.cancel()
            try:
                if has_remote_processes(spec.job):
                    with contextlib.suppress(ProcessLookupError, TimeoutError):
                        process.send_signal(signal.SIGINT)
                        async with asyncio.timeout(REMOTE_STOP_S):
                            await process.stdout.read()
                with contextlib.suppress(ConnectionError, TimeoutError):
                    to_watcher.write(b"\n")
                    async with asyncio.timeout(CLEANUP_S):
                        await from_watcher.read()  # which ends when the watcher exits
            finally:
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
    spec = msgspec.json.decode(line, type=ChildSpec)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # it is for the launcher, but may be sent to every process
    if os.fork() == 0:
        _watch_launcher(spec)
    reports = os.fdopen(os.dup(1), "wb", closefd=False)
    # No library or grandchild may use the launcher's socket or pipe.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    log_as(name_of(spec.job), spec.logs)
    lost_lines.keep_in(counters := SharedCounters(spec.counters), kind_of(spec.job))
    use_secret(spec.secret)

    def report(news: str | Job) -> None:
        reports.write(msgspec.json.encode(news) + b"\n")
        reports.flush()

    sockets = [socket.socket(fileno=descriptor) for descriptor in spec.descriptors]
    scratch = Path(spec.scratch) if spec.scratch else None
    try:
        spec.job.run(JobContext(sockets, scratch, counters, spec.logs, report, report))
    except SetupError as error:
        report(str(error))
        os._exit(1)  # the launcher may answer with a signal, which Ray's exit handlers would print as a crash


def _watch_launcher(spec: ChildSpec) -> NoReturn:
    """The watcher: waits for the launcher to write or die, then kills this session and removes its files.

    It is a process, because a thread cannot run while the child is frozen or holds the GIL, as Ray can.
    """
    for descriptor in (1, *spec.descriptors):
        os.close(descriptor)
    sys.stdin.buffer.read(1)
    end_session(os.getsid(0))
    if spec.scratch:
        shutil.rmtree(spec.scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _main()
