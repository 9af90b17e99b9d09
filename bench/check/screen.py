"""Prints the check's findings as they come, each under a label."""

import shutil
import textwrap

_LABEL_WIDTH = 12


def show(label: str, *lines: str) -> None:
    width = max(shutil.get_terminal_size((120, 24)).columns, 60)
    for line in lines:
        indents = label.ljust(_LABEL_WIDTH), " " * (_LABEL_WIDTH + 2)
        print(
            textwrap.TextWrapper(width, *indents, break_long_words=False, break_on_hyphens=False).fill(line), flush=True
        )
        label = ""
