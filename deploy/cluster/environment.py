"""What Ray is told. It reads most of this as it is imported, so nothing may import it first."""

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

_BOOTSTRAP = "ray_bootstrap_config.yaml"
_USERS_OWN = "TOKENYARD_USERS_OWN"


def cluster_token() -> dict[str, str]:
    """Ray's token follows from TOKENYARD_SECRET, unless the operator has given Ray one of its own."""
    if (secret := given_secret()) is None or {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    return {"RAY_AUTH_TOKEN": derived_key(secret, "ray").hex()}


def launched_by_ray_up() -> bool:
    return (Path.home() / _BOOTSTRAP).exists()


def private_home(folder: Path) -> dict[str, str]:
    """Without this file in its home, Ray asks the clouds' metadata addresses where it is running."""
    (folder / _BOOTSTRAP).write_text("provider: {type: local}\n")
    return {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}  # the last is for `pip install --user`


def users_own() -> dict[str, str]:
    """A record, for `restore_users_own`, of the variables that are changed on the way to an actor."""
    return {_USERS_OWN: json.dumps({name: os.environ.get(name) for name in ("HOME", "OMP_NUM_THREADS")})}


def restore_users_own() -> None:
    """For an actor. On a node that somebody else started there is no record, and only Ray's thread limit to lift."""
    set_variables(json.loads(os.environ.get(_USERS_OWN, '{"OMP_NUM_THREADS": null}')))


def set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
