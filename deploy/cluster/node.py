"""`tokenyard node`: replaces this process with `ray start`, under Tokenyard's settings."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from ...protocol.secret import current_secret, require_secret, use_secret_from_environment
from ..supervisor.reconciler import DRAIN_S
from ..user_secret import user_state_folder
from . import environment
from .head_state import keep_state_in

_HEAD_TRIES = 90
"""How often a node looks for its head, 2 s apart. A head that starts on a busy machine can outlast Ray's 20 tries."""


def start_node(arguments: list[str], state_dir: Path | None) -> NoReturn:
    """Executes `ray start`. The user's `arguments` come last, so they override the defaults here."""
    use_secret_from_environment()
    require_secret("A Ray node")
    defaults = [
        f"--object-store-memory={environment.OBJECT_STORE_BYTES}",
        f"--resources={json.dumps(environment.RESOURCES)}",
        *(["--include-dashboard=false"] if "--head" in arguments else []),
    ]
    waits = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": f"{DRAIN_S:g}", "RAY_NUM_REDIS_GET_RETRIES": str(_HEAD_TRIES)}
    variables = {**waits, **environment.WAIT_FOR_HEAD, **os.environ}
    if "--head" in arguments:
        variables |= _head_storage(state_dir)
    elif state_dir:
        print(f"Only a head keeps state, so this node does not use {state_dir}.", file=sys.stderr)
    variables |= environment.EVERYWHERE | environment.saved_user_variables() | environment.cluster_token()
    if not environment.launched_by_ray_up():  # which keeps its keys and credentials in the real home
        variables |= environment.private_home(Path(tempfile.mkdtemp(prefix="tokenyard-")))
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", *defaults, *arguments]
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # or a closed terminal would end a node that blocks, with its workers
    os.execve(sys.executable, command, variables)


def _head_storage(state_dir: Path | None) -> dict[str, str]:
    """The variables that say where a head keeps its state.

    By default there are none if the user has given Ray a store, or under `ray up`, which restarts all nodes together.
    """
    has_store = bool({"RAY_gcs_storage", "RAY_REDIS_ADDRESS"} & os.environ.keys())
    if state_dir is None and (has_store or environment.launched_by_ray_up()):
        return {}
    return keep_state_in(state_dir or user_state_folder() / "head", current_secret() or "")
