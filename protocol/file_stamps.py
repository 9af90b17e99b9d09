"""Stamps, which show whether files have been overwritten without reading their contents."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from .identity import digest_of

_WORKERS_FILES = "*.safetensors", "*.index.json", "config.json", "modules.json", "[0-9]*_*/*"


def stamp_of(paths: Iterable[Path]) -> str:
    """A digest of the files' names, sizes and times.

    A copy can restore a file's size and `mtime`, but only the kernel sets `ctime`.
    """
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):  # whoever reads the file reports that
            status = path.stat()
            stamps[ascii(path)] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return digest_of(stamps)


def weights_stamp(folder: Path) -> str:
    """The stamp of a model's weights and their configs."""
    return stamp_of(path for pattern in _WORKERS_FILES for path in folder.glob(pattern))
