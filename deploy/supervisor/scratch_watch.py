"""Notices that a private Ray's temporary folder is full or has been cleaned, which Ray's own errors would not say."""

import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..cluster.scratch import lack_of_room

log = logging.getLogger(__name__)

INTERVAL_S = 1.0


class ScratchWatch:
    """Logs trouble with the folder, and adds it to any worker's failure. Running workers do not need the folder."""

    def __init__(self, scratch: Path, report: Callable[[str], None]) -> None:
        self._scratch = scratch
        self._report = report
        threading.Thread(target=self._warn_of_changes, name="scratch watch", daemon=True).start()

    def report(self, failure: str) -> None:
        """Reports a worker's failure. If Ray can start no replacement, this process ends, to be run with a new Ray."""
        self._report(" ".join(filter(None, [failure, self._trouble()])))
        if self._is_cleaned():
            os._exit(1)

    def _is_cleaned(self) -> bool:
        session = self._scratch / "ray" / "session_latest"
        return not all((session / name).exists() for name in ("sockets/raylet", "sockets/plasma_store", "logs"))

    def _trouble(self) -> str | None:
        if self._is_cleaned():
            return (
                f"Ray's files in the temporary folder {self._scratch} have been removed, so a new worker takes a "
                "restart of Ray and all its workers. Set RAY_TMPDIR to a folder that is not cleaned."
            )
        return lack_of_room(self._scratch)

    def _warn_of_changes(self) -> None:
        known = None
        while True:
            time.sleep(INTERVAL_S)
            if (trouble := self._trouble()) and trouble != known:
                log.warning("%s The workers go on serving, but their log lines are lost.", trouble)
            known = trouble
