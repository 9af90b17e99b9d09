"""Makes a server's text safe to print."""

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_LAYOUT = {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def one_line(text: str) -> str:
    """Escapes every control character, line ends included, since a terminal would obey it."""
    return text.translate(_ESCAPES)


def lines(text: str) -> str:
    """Escapes control characters like `one_line`, but keeps newlines and tabs, and drops carriage returns."""
    return text.translate(_ESCAPES | _LAYOUT)
