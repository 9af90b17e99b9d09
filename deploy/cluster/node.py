"""`tokenyard node`: replaces this process with `ray start`, under Tokenyard's settings."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from ...protocol.secret import require_secret, use_secret_from_environment
from ..supervisor.reconciler import DRAIN_S
from . import environment


def start_node(arguments: list[str]) -> NoReturn:
    """Executes `ray start`. The user's `arguments` come last, so they override the defaults here."""
    use_secret_from_environment()
    require_secret("A Ray node")
    defaults = [
        f"--object-store-memory={environment.OBJECT_STORE_BYTES}",
        f"--resources={json.dumps(environment.RESOURCES)}",
        *(["--include-dashboard=false"] if "--head" in arguments else []),
    ]
    variables = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": f"{DRAIN_S:g}", **os.environ}
    variables |= environment.EVERYWHERE | environment.saved_user_variables() | environment.cluster_token()
    if not environment.launched_by_ray_up():  # which keeps its keys and credentials in the real home
        variables |= environment.private_home(Path(tempfile.mkdtemp(prefix="tokenyard-")))
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", *defaults, *arguments]
    os.execve(sys.executable, command, variables)
