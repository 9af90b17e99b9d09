"""A message as bytes: the MessagePack array [VERSION, message], in one frame."""

from typing import Any, Final, Literal

import msgspec

VERSION: Final = 2
"""Goes up when a message changes its meaning. A new field with a default needs no new version."""

MAX_BYTES = 256 << 20
"""Several times the largest real message, which is an `Encode` of many long passages."""

_PAIR = 0x92  # how MessagePack starts an array of two; a small integer is then one byte, itself
_ENCODER = msgspec.msgpack.Encoder()


class Undecodable(Exception):
    """Says what kind of frame it was, and nothing of what it held."""


class OtherVersion(Undecodable):
    pass


def encode(message: msgspec.Struct) -> bytes:
    return _ENCODER.encode((VERSION, message))


class Decoder:
    def __init__(self, accepts: Any) -> None:
        """`accepts` is a message's type, or a union of them."""
        pair: Any = tuple.__class_getitem__((Literal[VERSION], accepts))
        self._decode = msgspec.msgpack.Decoder(pair).decode

    def decode(self, frame: bytes) -> Any:
        try:
            return self._decode(frame)[1]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if len(frame) > 2 and frame[0] == _PAIR and VERSION != frame[1] < 0x80:
                raise OtherVersion(f"of wire version {frame[1]}, where this process has {VERSION}") from None
            raise Undecodable(f"of {len(frame)} bytes") from None
