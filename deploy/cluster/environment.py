"""The environment variables that configure Ray. Ray reads most as it is imported, so set them before any import."""

import json
import os
import site
from collections.abc import Mapping
from pathlib import Path

from ...protocol.secret import derived_key, given_secret

OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray accepts; nothing is stored in it
RESOURCES = {"TPU": 0}  # on finding one, Ray would ask Google's metadata host about it

EVERYWHERE = {
    # Nothing leaves the cluster.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",  # some versions report that reports are off
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or it copies the current folder to each worker
    # Workers get the machine, and only the supervisor gives up on them.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0",  # or every worker would take the first GPU
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # Workers' lines arrive in the form that the supervisor knows.
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}

ON_ONE_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it binds the outward address, even when asked for 127.0.0.1
    "RAY_AUTH_MODE": "token",  # or any user of the machine can run code in it
    "RAY_health_check_failure_threshold": "1000000",
    "RAY_enable_metrics_collection": "0",
}

WAIT_FOR_HEAD = {"RAY_gcs_rpc_server_reconnect_timeout_s": str(7 * 24 * 3600)}
"""How long a cluster's processes go on without its head, unless the user has set that. Ray's default is a minute."""

_BOOTSTRAP = "ray_bootstrap_config.yaml"
_SAVED_VARIABLES = "TOKENYARD_USERS_OWN"


def cluster_token() -> dict[str, str]:
    """Ray's token variable, derived from TOKENYARD_SECRET. Empty if the operator has given Ray a token already."""
    if (secret := given_secret()) is None or {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    return {"RAY_AUTH_TOKEN": derived_key(secret, "ray").hex()}


def launched_by_ray_up() -> bool:
    return (Path.home() / _BOOTSTRAP).exists()


def private_home(folder: Path) -> dict[str, str]:
    """Makes `folder` a home for Ray, and returns the variables that point Ray there.

    The folder gets a bootstrap file, without which Ray asks the clouds' metadata addresses where it is running.
    """
    (folder / _BOOTSTRAP).write_text("provider: {type: local}\n")
    return {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}  # the last is for `pip install --user`


def saved_user_variables() -> dict[str, str]:
    """Saves the user's values of the variables that change on the way to an actor, for `restore_user_variables`."""
    return {_SAVED_VARIABLES: json.dumps({name: os.environ.get(name) for name in ("HOME", "OMP_NUM_THREADS")})}


def restore_user_variables() -> None:
    """In an actor, restores the saved variables. On a node with none saved, only lifts Ray's limit on threads."""
    set_variables(json.loads(os.environ.get(_SAVED_VARIABLES, '{"OMP_NUM_THREADS": null}')))


def set_variables(variables: Mapping[str, str | None]) -> None:
    """Sets environment variables, and unsets those whose value is None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
