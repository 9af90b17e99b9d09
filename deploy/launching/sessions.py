"""Kills a POSIX session. Each of the launcher's children leads one, which holds its descendants even after it dies."""

import contextlib
import os
import time

import psutil

_POLL_S = 0.01


def end_session(leader: int) -> None:
    """Kills every process in the session but the caller, and returns when they are gone."""
    while members := [process for process in psutil.process_iter() if _lives_in(leader, process)]:
        for process in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(_POLL_S)


def _lives_in(leader: int, process: psutil.Process) -> bool:
    try:
        in_session = process.pid not in (0, os.getpid()) and os.getsid(process.pid) == leader
        return in_session and process.status() != psutil.STATUS_ZOMBIE
    except (ProcessLookupError, PermissionError, psutil.NoSuchProcess):
        return False
