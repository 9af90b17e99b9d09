"""Starts a private Ray on this machine, which listens on and connects to loopback only.

Ray reads most of its settings as it is imported, so nothing may import it before `embedded_ray` does.
"""

import contextlib
import io
import logging
import os
import re
import secrets
import site
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from ...protocol.errors import SetupError
from ..plan import Plan
from .rank import Environment

log = logging.getLogger(__name__)

_SETTINGS = {
    # Nothing leaves the machine.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it binds the outward address, even when asked for 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",  # some versions report that reports are off
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or it copies the current folder to each worker
    "RAY_AUTH_MODE": "token",  # or any user of the machine can run code in it
    # Workers get the machine, and only the supervisor gives up on them.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0",  # or every worker would take the first GPU
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_health_check_failure_threshold": "1000000",
    "RAY_enable_metrics_collection": "0",
    # Workers' lines arrive in the form that `_WorkerLines` knows.
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}
_OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray accepts; nothing is stored in it
_VITAL_PROCESSES = ("gcs_server", "raylet")


@contextlib.contextmanager
def embedded_ray(plan: Plan, scratch: Path) -> Iterator[Environment]:
    """Takes over this process's environment and folder, and yields what workers must be given back of them.

    Ray and this process end together, whichever goes first.
    """
    assert "ray" not in sys.modules, "Ray was imported with its default settings"
    users_own = {name: os.environ.get(name) for name in ("HOME", "OMP_NUM_THREADS")}
    _confine(scratch)
    with contextlib.redirect_stdout(_WorkerLines()), contextlib.redirect_stderr(_WorkerLines()):
        _start(plan, scratch)
        vital = [child for child in psutil.Process().children() if child.name() in _VITAL_PROCESSES]
        for process in vital:
            threading.Thread(target=_end_with, args=(process,), daemon=True).start()
        yield users_own


def _confine(home: Path) -> None:
    # Without this file in its home, Ray asks the clouds' metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # so that `pip install --user` survives the change of home
    os.environ.update(_SETTINGS, HOME=str(home), RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.chdir(home)  # Ray puts the current folder on its workers' import path


def _start(plan: Plan, scratch: Path) -> None:
    import ray

    try:
        ray.init(
            address="local",  # whatever RAY_ADDRESS says
            num_cpus=sum(pool.ranks for pool in plan.pools),
            num_gpus=plan.gpus,
            resources={"TPU": 0},  # on finding one, Ray would ask Google's metadata host about it
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=str(scratch / "ray"),  # Ray makes this folder writable by all, so it sits in a private one
        )
    except Exception as error:  # Ray raises many kinds, the plain one among them
        raise SetupError(f"Ray did not start: {error}") from error


def _end_with(process: psutil.Process) -> None:
    name = process.name()
    process.wait()
    log.error("Ray's %s has died.", name)
    os._exit(1)  # an orderly exit would wait on Ray


class _WorkerLines(io.TextIOBase):
    """Ray prints its workers' output among its own remarks. This passes on the first and drops the second."""

    _FROM_WORKER = re.compile(r"\(Rank pid=\d+\) (.*)", re.DOTALL)

    def write(self, text: str) -> int:
        if line := self._FROM_WORKER.match(text):
            print(line[1], file=sys.__stderr__, flush=True)
        return len(text)

    def fileno(self) -> int:
        return 2
