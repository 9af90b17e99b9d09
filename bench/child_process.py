"""Calls a function in a process of its own, so that it starts with the device's memory free and leaves it free."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

from ..protocol.errors import SetupError

Result = TypeVar("Result")


def call_isolated(function: Callable[[], Result], deadline_s: float) -> Result:
    """Calls `function` in a new process, and returns its result.

    Raises `SetupError` if the function does, if the process dies, or if `time.monotonic` reaches the deadline.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_answer, args=(function, theirs))
    child.start()
    theirs.close()
    try:
        if not ours.poll(max(deadline_s - time.monotonic(), 0)):
            raise SetupError("It ran out of time.")
        result: Result | SetupError = ours.recv()
    except (EOFError, ConnectionError):
        raise SetupError("Its process died.") from None
    finally:
        _end(psutil.Process(child.pid))
        child.join()
    if isinstance(result, SetupError):
        raise result
    return result


def _answer(function: Callable[[], object], parent: Connection) -> None:
    try:
        parent.send(function())
    except SetupError as error:
        parent.send(error)
    with contextlib.suppress(EOFError):
        parent.recv()  # the process waits to be killed, so that the parent can still find its children


def _end(child: psutil.Process) -> None:
    """Kills a child and its descendants, such as vLLM's engine, and waits for those to give up their memory."""
    descendants = child.children(recursive=True)
    for process in child, *descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=5)
