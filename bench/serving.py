"""Starts and stops `tokenyard serve`, for the benchmarks that bring their own server."""

import asyncio
import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ..protocol.errors import SetupError
from .stream import quote

START_TIMEOUT_S = 900  # a first start downloads and compiles
_STOP_TIMEOUT_S = 30
_COMMAND = (sys.executable, "-P", "-c", "from tokenyard.deploy.cli import main; main()", "serve", "--port", "0")
_READY = re.compile(rb"^Serving .+ at (http://\S+) ", re.MULTILINE)


class Started(NamedTuple):
    """A running server's URL, and how long it took to become ready."""

    url: str
    took_s: float


@contextlib.asynccontextmanager
async def serving(
    arguments: Sequence[str], variables: Mapping[str, str] | None = None, log_to_pipe: bool = False
) -> AsyncIterator[Started]:
    """Runs `tokenyard serve` with `arguments` within the block. The user's TOKENYARD_ variables are not passed on.

    The server logs to a file or, with `log_to_pipe`, to a pipe. Nothing reads the log once the server is ready, so that
    pipe fills up.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TOKENYARD_", "VLLM_"))}
    environment |= variables or {}
    with _pipe() if log_to_pipe else _file() as (reader, log):
        began_s, output = time.perf_counter(), b""
        process = await asyncio.create_subprocess_exec(*_COMMAND, *arguments, stdout=log, stderr=log, env=environment)
        try:
            while not (ready := _READY.search(output := output + (reader.read() or b""))):
                if process.returncode is not None or time.perf_counter() - began_s > START_TIMEOUT_S:
                    last_line = quote(output.strip().rpartition(b"\n")[2])
                    raise SetupError(f"`tokenyard serve {' '.join(arguments)}` did not start: {last_line}")
                await asyncio.sleep(0.05)
            yield Started(ready[1].decode(), time.perf_counter() - began_s)
        finally:
            await _stop(process)


@contextlib.contextmanager
def _file() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    with tempfile.NamedTemporaryFile() as writer, Path(writer.name).open("rb", buffering=0) as reader:
        yield reader, writer


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    with os.fdopen(read_end, "rb", buffering=0) as reader, os.fdopen(write_end, "wb") as writer:
        yield reader, writer


async def _stop(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.terminate()
        try:
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                await process.wait()
        except TimeoutError:
            process.kill()  # its children end when it does
    await process.wait()
