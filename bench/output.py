"""What every report needs, to be printed or saved."""

import os
import sys
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from ..protocol.errors import SetupError


def number(value: float | None, decimals: int) -> str:
    return "n/a" if value is None else f"{value:,.{decimals}f}"


def as_json(results: object) -> str:
    return msgspec.json.format(msgspec.json.encode(results)).decode()


def plain_console(stderr: bool = False) -> Console:
    """Some of the text is a server's or a file's name, so none of it is read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain_table(first_heading: str = "") -> Table:
    return Table(first_heading, box=box.SIMPLE_HEAD, show_edge=False)


def check_writable(path: Path) -> None:
    """Called before the measuring, so that none of it is lost to a slip in a file's name."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"Cannot write {path}. Name a file in a folder that exists and may be written.")


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from error
    print(f"Wrote {path}", file=sys.stderr)
