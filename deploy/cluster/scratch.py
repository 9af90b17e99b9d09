"""The temporary folder of a private Ray, which keeps its sockets and logs there. Nothing else that serves needs one."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...protocol.errors import SetupError

MIN_FREE_BYTES = 4 << 20
"""With less room than this, a folder counts as full. Ray would fail in it, with an error that names no cause."""


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder under RAY_TMPDIR or /tmp. TMPDIR is often too long a path for Ray's Unix sockets."""
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    with contextlib.ExitStack() as stack:
        try:
            made = tempfile.TemporaryDirectory(prefix="tokenyard-", dir=parent, ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(made))
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        except OSError as error:
            message = f"Cannot make a folder in {parent}: {error.strerror}. Set RAY_TMPDIR to another."
            raise SetupError(message) from error
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # systemd's cleaning by age passes over a locked folder
        if shortage := lack_of_room(folder):
            raise SetupError(shortage)
        yield folder


def lack_of_room(folder: Path) -> str | None:
    """A message that says that a scratch folder is full, or None if it is not."""
    with contextlib.suppress(FileNotFoundError):
        if shutil.disk_usage(folder).free < MIN_FREE_BYTES:
            return f"The temporary folder {folder.parent} is full. Make room there, or set RAY_TMPDIR to another."
    return None
