"""Writes tables and lists in Markdown."""

import re
import textwrap


def table(heading, rows):
    escaped = [[cell.replace("|", r"\|") for cell in row] for row in [heading, *rows]]
    lines = [f"| {' | '.join(row)} |\n" for row in escaped]
    return "".join([lines[0], "|---" * len(heading) + "|\n", *lines[1:]])


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def paragraph(text):
    return textwrap.fill(text, 120, break_on_hyphens=False) + "\n"


def as_markdown(help_text):
    """Marks as code the flags, file names and symbols in a help text."""
    return re.sub(r"--[a-z0-9-]+|\w*\.(?:json|toml|yaml)\b|\*|\{[{%]", r"`\g<0>`", help_text)
