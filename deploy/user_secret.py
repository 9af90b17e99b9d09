"""The secret that one user's components share on loopback, when they are started separately and given none."""

import contextlib
import os
import tempfile
from pathlib import Path

from ..protocol.errors import SetupError
from ..protocol.secret import checked_secret, new_secret


def user_state_folder() -> Path:
    """Where Tokenyard keeps what must outlast a restart. It may start with a `~`."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "tokenyard")


def user_secret() -> str:
    """Reads the secret from a file that only the user can read. The first component to start writes that file."""
    path = user_state_folder() / "secret"
    try:
        path = path.expanduser()
        if not path.exists():
            _create(path)
        status, text = path.stat(), path.read_text(errors="replace")
    except (OSError, RuntimeError) as error:  # the second if the user has no home
        raise SetupError(
            f"Cannot keep a secret in {path}: {error}. Give every process the same TOKENYARD_SECRET, from "
            "`tokenyard secret`."
        ) from error
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise SetupError(f"Other users can read or change {path}. Remove it, and a new secret will be made.")
    return checked_secret(text, str(path))


def _create(path: Path) -> None:
    """Writes a new secret. Of components that start together the first wins, and none sees a half-written file."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary, contextlib.suppress(FileExistsError):
        print(new_secret(), file=temporary, flush=True)
        os.link(temporary.name, path)
