"""The folder in which Ray's head keeps the cluster's state, so that it finds its nodes again after a restart."""

import fcntl
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import msgspec

from ...protocol.errors import SetupError
from ...protocol.secret import derived_key

FORMAT_VERSION = 1


class _Stamp(msgspec.Struct, frozen=True):
    """The release and the secret that a stored state belongs to. A head that differs in either cannot use it."""

    version: int
    tokenyard: str
    ray: str
    secret_digest: str


def keep_state_in(folder: Path, secret: str) -> dict[str, str]:
    """Prepares `folder`, and returns the variables that make Ray's head keep its state there, in RocksDB.

    The state of another release or secret is discarded. Only the user can read the state, since it holds the secret.
    """
    stamp = _Stamp(FORMAT_VERSION, version("tokenyard"), version("ray"), derived_key(secret, "head state").hex())
    try:
        folder = folder.expanduser().absolute()
        database, stamp_path = folder / "ray-gcs", folder / "ray-gcs.json"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _refuse_if_in_use(database)
        if not database.exists() or _read(stamp_path) != stamp:
            if database.exists():
                print(f"Starting a new cluster: {folder} has that of another release or secret.", file=sys.stderr)
                shutil.rmtree(database)
            stamp_path.write_bytes(msgspec.json.encode(stamp))
        database.mkdir(mode=0o700, exist_ok=True)
        database.chmod(0o700)  # Kubernetes opens a volume's files to the pod's group
    except (OSError, RuntimeError) as error:  # the second if the user has no home
        raise SetupError(f"Cannot keep the head's state in {folder}: {error}. Pass another --state-dir.") from error
    return {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(database)}


def _read(stamp_path: Path) -> _Stamp | None:
    try:
        return msgspec.json.decode(stamp_path.read_bytes(), type=_Stamp)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _refuse_if_in_use(database: Path) -> None:
    """Raises `SetupError` if a running head holds RocksDB's lock on the state."""
    for path in database.rglob("LOCK"):
        with path.open("rb") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise SetupError(
                    f"A head is already running with its state in {database.parent}. Stop it, or pass another "
                    "--state-dir."
                ) from None
