"""Encodes a large JSON value a piece at a time, so that it neither stalls the event loop nor lies whole in memory.

A long array goes into a response as a `lazy_list`, whose items are made only as `pieces` reaches them.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Generic, TypeVar, cast

import msgspec

Source = TypeVar("Source")
Item = TypeVar("Item")

PIECE_ITEMS = 64
"""Items in one piece. This many tokens, with twenty alternatives each, take about two milliseconds to encode."""

_GAP = b"\0"  # JSON has this byte only in escaped form
_RAW_GAP = msgspec.Raw(_GAP)


class LazyItems(Generic[Item]):
    """Consecutive items of an array. Each is made from one of `sources` only when it is about to be encoded.

    Items that are `shared` by several arrays keep their JSON, so that they are made and encoded once.
    """

    def __init__(
        self,
        sources: Iterable[Source],
        make: Callable[[Source], Item],
        shared: bool = False,
        piece_items: int = PIECE_ITEMS,
    ) -> None:
        self._sources: Iterable[Any] = sources
        self._make: Callable[[Any], Item] = make
        self._shared = shared
        self._piece_items = piece_items
        self._kept: list[bytes] | None = None

    def __iter__(self) -> Iterator[bytes]:
        """Yields the items' JSON, with commas between them and no brackets around them."""
        if self._kept is not None:
            yield from self._kept
            return
        kept = []
        for piece in self._encode():
            if self._shared:
                kept.append(piece)
            yield piece
        self._kept = kept if self._shared else None

    def _encode(self) -> Iterator[bytes]:
        items, comma = map(self._make, self._sources), b""
        while batch := list(itertools.islice(items, self._piece_items)):
            encoded, lazy = _with_gaps(batch)
            yield from _filled(comma + encoded[1:-1], lazy)
            comma = b","


class _LazyList:
    def __init__(self, parts: Iterable[LazyItems[Any]]) -> None:
        self._parts = parts

    def pieces(self) -> Iterator[bytes]:
        opening = b"["
        for part in map(iter, self._parts):
            if (first := next(part, None)) is not None:
                yield opening + first
                yield from part
                opening = b","
        yield b"[]" if opening == b"[" else b"]"


def concatenated(*parts: LazyItems[Item]) -> list[Item]:
    """Stands for the list of the parts' items, in a value that only `pieces` will read."""
    return cast(list[Item], _LazyList(parts))


def lazy_list(
    sources: Collection[Source], make: Callable[[Source], Item], piece_items: int = PIECE_ITEMS
) -> list[Item]:
    """Stands for `list(map(make, sources))`, in a value that only `pieces` will read. A short list is made at once."""
    if len(sources) <= piece_items:
        return list(map(make, sources))
    return concatenated(LazyItems(sources, make, piece_items=piece_items))


def pieces(value: object, before: bytes = b"", after: bytes = b"") -> Iterable[bytes]:
    """The JSON of `value`, between `before` and `after`. Each piece is made when it is asked for, in a short time."""
    encoded, lazy = _with_gaps(value)
    return _filled(before + encoded + after, lazy) if lazy else (before + encoded + after,)


def _with_gaps(value: object) -> tuple[bytes, list[_LazyList]]:
    """The JSON of `value` with a `_GAP` in place of each lazy list, and those lists."""
    lazy: list[_LazyList] = []

    def leave_gap(items: _LazyList) -> msgspec.Raw:
        lazy.append(items)
        return _RAW_GAP

    return msgspec.json.encode(value, enc_hook=leave_gap), lazy


def _filled(encoded: bytes, lazy: list[_LazyList]) -> Iterator[bytes]:
    """Yields the JSON from `_with_gaps`, with each lazy list's pieces in its gap."""
    *parts, last = encoded.split(_GAP)
    for part, items in zip(parts, lazy, strict=True):
        yield part
        yield from items.pieces()
    yield last
