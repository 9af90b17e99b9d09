"""Gets a card's tilings, and whether each kernel is right on it: from the cache, or else from a child process.

The kernels run in a child, since an illegal access spoils a CUDA context for good, and a bad compile can crash.
"""

import contextlib
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing import Pipe
from typing import Literal, Protocol

import msgspec

from ....protocol.errors import SetupError
from ...ops.cuda.device import DeviceProperties
from ...ops.cuda.ops import kernels_version
from ...ops.cuda.tiling import Tiling
from ..cache_files import locked_cache_file
from .subject import Check, Report, Subject, Task, Tune

log = logging.getLogger(__name__)

GPU = f"{DeviceProperties.__module__}:Gpu"
"""The name of the function that opens the child's `Device`."""

TUNING_LIMIT_S = 60.0
"""The child is stopped after this long. It is asked to try nothing new in the last fifth, so that seldom happens."""

_TIMEOUT_S = 600.0  # for the child to start, and for each check


class Verdict(msgspec.Struct, frozen=True):
    """What a self-check has found. This is also its stored form."""

    version: Literal[1]
    tilings: dict[str, Tiling]
    results: dict[str, str | None]  # for each check, why it failed, or None if it passed
    ended_s: float  # since the epoch

    @property
    def failures(self) -> dict[str, str]:
        return {name: failure for name, failure in self.results.items() if failure}


def get_verdict(subject: Subject, properties: DeviceProperties, device: str = GPU, recheck: bool = False) -> Verdict:
    """Tunes once for each card, subject and version of the software, and checks until everything has passed.

    A cached failure is checked again, since the user may have mended its cause, such as a missing library. With
    `recheck`, so is a cached pass. A verdict that another rank reaches while this one waits is always used.
    """
    key = msgspec.json.encode([msgspec.structs.replace(subject, settings=None), properties, kernels_version()])
    asked_s = time.time()
    with locked_cache_file("self-checks", key, "The kernels' self-check") as cache:
        cached = cache.read(Verdict)
        if cached and (asked_s < cached.ended_s <= time.time() or not (cached.failures or recheck)):
            return cached
        tilings = cached.tilings if cached and cached.tilings else _tune(subject, device)
        cache.write(verdict := Verdict(1, tilings, _check(subject, tilings, device), time.time()))
        return verdict


def _tune(subject: Subject, device: str) -> dict[str, Tiling]:
    """The tilings of the kernels that were tuned before the time ran out, or the child died."""
    tilings: dict[str, Tiling] = {}
    if subject.uses:
        log.info("Tuning the kernels for this card and model, which takes up to %.0f s, once.", TUNING_LIMIT_S)
        with _child(Tune(subject, 0.8 * TUNING_LIMIT_S), device) as receive:
            deadline_s = time.monotonic() + TUNING_LIMIT_S
            while (report := receive(deadline_s - time.monotonic())).tilings is not None:
                tilings = report.tilings
        if report.failure:
            log.warning("Tuning ended early, so some kernels keep their default tilings: %s.", report.failure)
    return tilings


def _check(subject: Subject, tilings: dict[str, Tiling], device: str) -> dict[str, str | None]:
    log.info("Checking the kernels against plain torch on this card.")
    results: dict[str, str | None] = {}
    while names := [name for name in subject.checks if name not in results]:
        with _child(Check(subject, tilings, names, list(filter(results.get, results))), device) as receive:
            for name in names:
                if (report := receive(_TIMEOUT_S)).out_of_memory:
                    raise SetupError(f"The card has too little free memory to check {name}: {report.failure}")
                results[name] = report.failure
                if report.failure:
                    break
    return results


class _Receive(Protocol):
    def __call__(self, timeout_s: float, /) -> Report:
        """The child's next report. Its exit, or its silence for this long, comes as a failure."""


@contextlib.contextmanager
def _child(task: Task, device: str) -> Iterator[_Receive]:
    """Starts a child on a task, and waits until it has opened the card."""
    reports, sender = Pipe(duplex=False)
    with reports, os.fdopen(os.memfd_create("self-check"), "w+", errors="replace") as output:
        with sender:
            arguments = [device, str(sender.fileno()), msgspec.json.encode(task).decode()]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[sender.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )

        def receive(timeout_s: float) -> Report:
            if not reports.poll(max(timeout_s, 0)):
                return Report(failure="it had not finished in time")
            try:
                return msgspec.json.decode(reports.recv_bytes(), type=Report)
            except EOFError:
                code = process.wait()
                output.seek(0)
                ending = f"signal {-code}" if code < 0 else f"status {code}"
                return Report(failure=": ".join([f"its process ended with {ending}", *output.read().splitlines()[-1:]]))

        try:
            if failure := receive(_TIMEOUT_S).failure:
                raise SetupError(f"The kernels' self-check could not start: {failure}")
            yield receive
        finally:
            process.kill()
            process.wait()
