"""Formatting that all the reports share: numbers, JSON, consoles and tables."""

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table


def number(value: float | None, decimals: int) -> str:
    return "n/a" if value is None else f"{value:,.{decimals}f}"


def as_json(results: object) -> str:
    return msgspec.json.format(msgspec.json.encode(results)).decode()


def plain_console(stderr: bool = False) -> Console:
    """A console that reads no text as markup, since some of the text comes from servers and file names."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain_table(first_heading: str = "") -> Table:
    return Table(first_heading, box=box.SIMPLE_HEAD, show_edge=False)
