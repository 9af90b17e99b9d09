"""One machine's copies of a fleet's adapters: a folder in which each is a file, named by its id and never changed.

Workers read only these copies, so nothing that becomes of an adapter's own folder can reach a running request.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Container, Iterator
from pathlib import Path

from ...protocol.adapter import AdapterId, adapter_id
from ...protocol.errors import SetupError
from ...protocol.secret import current_secret, derived_key

ABANDONED_S = 3600.0
"""A partial file that has not grown for this long is taken to be abandoned, and is removed."""

_PARTIAL = ".partial-"
_LOCAL = "local-"


class Store:
    """A named folder of adapters in the user's cache. The first write creates it, readable only by that user."""

    def __init__(self, name: str) -> None:
        self.folder = _all_stores() / name

    def held(self) -> set[AdapterId]:
        try:
            return {path.name for path in self.folder.iterdir() if path.name.isalnum()}
        except OSError:
            return set()

    def write(self, name: str, contents: bytes) -> None:
        """Writes a whole file at once. Raises `SetupError`."""
        with self._partial(secrets.token_hex(8)) as path:
            path.write_bytes(contents)
            path.replace(self.folder / name)

    def read_piece(self, adapter: AdapterId, start: int, length: int) -> bytes:
        with self._explaining("read from"), (self.folder / adapter).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def write_piece(self, adapter: AdapterId, transfer: str, piece: bytes, is_last: bool) -> None:
        """Appends a piece to a transfer's partial file. After the last, checks the file's hash and renames it."""
        with self._partial(transfer) as path:
            with path.open("ab") as file:
                file.write(piece)
            if is_last:
                if adapter_id(path.read_bytes()) != adapter:
                    raise OSError("the copy that it was sent is damaged")
                path.replace(self.folder / adapter)

    def keep_only(self, adapters: Container[AdapterId]) -> None:
        """Removes the other adapters, and abandoned partial files."""
        with self._explaining("remove from"):
            for adapter in self.held():
                if adapter not in adapters:
                    (self.folder / adapter).unlink(missing_ok=True)
        for path in self.folder.glob(f"{_PARTIAL}*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_S:
                    path.unlink()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def _partial(self, transfer: str) -> Iterator[Path]:
        """The path of a file that is being written, which is removed if that fails."""
        path = self.folder / f"{_PARTIAL}{transfer}"
        with self._explaining("write to"):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            try:
                yield path
            except OSError:
                path.unlink(missing_ok=True)
                raise

    @contextlib.contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Cannot {verb} the store of adapters, {self.folder}: {error.strerror or error}. XDG_CACHE_HOME "
                "says where it is."
            ) from error


def cluster_store_name(fleet_name: str) -> str:
    """The name of a fleet's stores on a cluster. Each of its supervisors derives the same one."""
    return f"cluster-{fleet_name}-{derived_key(current_secret() or '', 'adapter store').hex()[:8]}"


@contextlib.contextmanager
def local_store_name() -> Iterator[str]:
    """Creates a store that lasts as long as the block, and yields its name.

    A store's folder is locked while it is in use. Unlocked ones were left by killed servers, and are removed.
    """
    store = Store(name := _LOCAL + secrets.token_hex(8))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a later write reports any trouble with the folder
            for folder in _all_stores().glob(f"{_LOCAL}*"):
                with contextlib.suppress(OSError), _locked(folder):
                    shutil.rmtree(folder)
            (unlocked := store.folder.with_name(f".{name}")).mkdir(0o700, parents=True)
            stack.enter_context(_locked(unlocked))
            unlocked.rename(store.folder)
        stack.callback(store.remove)
        yield name


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises `OSError` if another process has the folder locked."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _all_stores() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - a user may have no home
    return Path(cache, "tokenyard", "adapters").absolute()
