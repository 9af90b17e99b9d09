"""Reads the image files that a user attaches to a message."""

import base64
import contextlib
import shlex
from pathlib import Path

from ...protocol.errors import SetupError
from .terminal import one_line

Part = dict[str, object]


def image_part(path: Path) -> Part:
    """The file as a part of a chat message. The server tells its format from its bytes."""
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {one_line(str(path))}: {error.strerror}.") from error
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}


def typed_path(text: str) -> Path:
    """A path as it is typed, or with the quotes or backslashes that a terminal adds when a file is dropped on it."""
    with contextlib.suppress(ValueError):
        if len(words := shlex.split(text)) == 1:
            return Path(words[0])
    return Path(text)
