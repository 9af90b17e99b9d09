"""Writes results to files, in such a way that no earlier result and no input is lost."""

import itertools
import os
import secrets
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from ..protocol.errors import SetupError


def check_writable(path: Path) -> None:
    """Refuses a path that cannot be written. Call it before measuring, so that a typo loses no results."""
    folder = path.resolve().parent
    may_replace = _is_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK))
    if path.is_dir() or not may_replace or (path.exists() and not os.access(path, os.W_OK)):
        raise SetupError(f"Cannot write {path}. Name a file in a folder that exists and may be written.")


def check_distinct(paths: Mapping[str, Path | None]) -> None:
    """Refuses two flags that name one file, however its name is spelt. `paths` is by flag."""
    files = [(flag, path) for flag, path in paths.items() if path and not _is_stream(path)]
    for (flag, path), (other_flag, other) in itertools.combinations(files, 2):
        if path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve():
            raise SetupError(f"{flag} and {other_flag} both name {path}, which would be overwritten. Rename one.")


def unused_name(path: Path) -> Path:
    """The first of name.ext, name.1.ext, name.2.ext and so on that does not exist."""
    numbered = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def write_file(path: Path, text: str, keep_old: bool = False) -> None:
    """Replaces a file atomically. With `keep_old`, the old file is first copied to an unused name beside it."""
    data, remark = text.encode(errors="replace"), ""
    try:
        if keep_old and path.is_file() and path.stat().st_size:
            remark = f". The file that it replaced is kept as {shutil.copy2(path, unused_name(path))}"
        if _is_stream(path):
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from error
    print(f"Wrote {path}{remark}", file=sys.stderr)


def _replace(path: Path, data: bytes) -> None:
    """Writes a new file and renames it, so that a kill or a full disk leaves the old one whole."""
    temporary = path.with_name(f".tokenyard-{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Whether a path is a pipe or a device such as /dev/null, which holds nothing to lose and must not be replaced."""
    return path.is_fifo() or path.is_char_device()
