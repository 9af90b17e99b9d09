"""Finds blocked phrases in text that arrives in pieces, at a cost that does not grow with the number of phrases."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Self, TypeAlias

from ...protocol.checkpoint import read_text
from ...protocol.errors import SetupError

_Node: TypeAlias = dict[str, "_Node"]
_END = ""  # the key of a node at which a phrase is complete


class Blocklist:
    """The blocked phrases, as a trie of case-folded characters."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self.root: _Node = {}
        for phrase in phrases:
            node = self.root
            for char in phrase:
                node = node.setdefault(char.casefold(), {})
            node[_END] = {}

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a file with one phrase a line.

        The phrases are normalized to NFC, since models write accented letters composed and some editors do not.
        """
        lines = unicodedata.normalize("NFC", read_text(path)).splitlines()
        if not (phrases := [line.strip() for line in lines if line.strip()]):
            raise SetupError(f"{path} has no phrases. Write one a line, or leave out --blocked-phrases.")
        return cls(phrases)


class PhraseFilter:
    """Cuts one choice's text at the first blocked phrase, holding back only text that could still begin one."""

    def __init__(self, blocklist: Blocklist) -> None:
        self.blocked = False
        self._root = blocklist.root
        self._held = ""
        self._partial: list[tuple[int, _Node]] = []  # each match under way, with its length; the longest is first

    def push(self, text: str) -> str:
        """Takes more text, and returns what is now known to precede any phrase. The text ends once `blocked` is set."""
        seen = self._held + text
        for end, char in enumerate(text, len(self._held) + 1):
            key, partial = char.casefold(), [*self._partial, (0, self._root)]
            self._partial = [(length + 1, node[key]) for length, node in partial if key in node]
            for length, node in self._partial:
                if _END in node:
                    self.blocked, self._held = True, ""
                    return seen[: end - length]
        clear = len(seen) - (self._partial[0][0] if self._partial else 0)
        self._held = seen[clear:]
        return seen[:clear]

    def flush(self) -> str:
        """Returns the text that was held back, at the end of the choice."""
        held, self._held = self._held, ""
        return held
