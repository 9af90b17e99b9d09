"""Connects this process to Ray: to a cluster, or to a private one that listens on and connects to loopback only."""

import contextlib
import logging
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...protocol.errors import SetupError
from . import environment
from .scratch import lack_of_room, scratch_folder

log = logging.getLogger(__name__)

HEAD_TIMEOUT_S = 60.0
"""How long to wait for Ray's head to answer, since it may be starting at the same time."""

_NAMESPACE = "tokenyard"


@contextlib.contextmanager
def using_ray(address: str | None, cpus: int = 1, gpus: int = 0) -> Iterator[None]:
    """Joins the cluster at `address`, of which this machine must be a node. With None, starts one of this size."""
    with contextlib.ExitStack() as stack:
        if address is None:
            start_private(stack.enter_context(scratch_folder()), cpus, gpus)
        else:
            join(address)
        stack.callback(sys.modules["ray"].shutdown)
        yield


def start_private(scratch: Path, cpus: int, gpus: int) -> None:
    """Starts a Ray for this machine alone, on loopback, with its files under `scratch`, and connects to it."""
    assert "ray" not in sys.modules, "Ray was imported with its default settings"
    users_home = os.environ.get("HOME")
    os.environ.update(environment.saved_user_variables(), RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(environment.EVERYWHERE | environment.ON_ONE_MACHINE | environment.private_home(scratch))
    try:
        _init(
            address="local",  # whatever RAY_ADDRESS says
            num_cpus=cpus,
            num_gpus=gpus,
            resources=environment.RESOURCES,
            object_store_memory=environment.OBJECT_STORE_BYTES,
            include_dashboard=False,
            _temp_dir=str(scratch / "ray"),  # Ray makes this folder writable by all, so it sits in a private one
        )
    except Exception as error:  # Ray raises many kinds, the plain one among them
        raise SetupError(f"Ray did not start: {lack_of_room(scratch) or error}") from error
    finally:
        environment.set_variables({"HOME": users_home})


def join(address: str) -> None:
    """Connects this process to the Ray cluster at `address`, of which this machine must be a node."""
    os.environ.update(environment.WAIT_FOR_HEAD | dict(os.environ) | environment.EVERYWHERE)
    os.environ.update(environment.cluster_token())
    if address != "auto":
        _wait_for_head(address)
    try:
        _init(address=address)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SetupError(
            f"Cannot join Ray at {address}: {cause}. This machine must be one of the cluster's nodes, and have its "
            "TOKENYARD_SECRET or RAY_AUTH_TOKEN."
        ) from error


def _wait_for_head(address: str) -> None:
    """Checks that `address` is HOST:PORT, and waits until something listens there.

    Ray itself would wait for many minutes, and would take "local" for an order to start a cluster with its defaults.
    """
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise SetupError(f"--ray-address is {address!r}. Give the head's HOST:PORT, such as 10.0.0.1:6379, or auto.")
    deadline_s, announced = time.monotonic() + HEAD_TIMEOUT_S, False
    while True:
        try:
            return socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except OSError as error:
            if time.monotonic() > deadline_s:
                raise SetupError(f"No Ray head answers at {address}: {error.strerror or error}.") from error
        if not announced:
            log.info("Waiting for Ray's head at %s", address)
            announced = True
        time.sleep(0.5)


def _init(**settings: Any) -> None:
    import ray

    with contextlib.chdir("/"):  # Ray puts the current folder on its workers' import path
        ray.init(namespace=_NAMESPACE, logging_level=logging.ERROR, **settings)
