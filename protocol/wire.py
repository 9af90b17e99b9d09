"""The wire format: each message is one frame, which holds the MessagePack array [VERSION, message]."""

from typing import Any, Final, Literal

import msgspec

VERSION: Final = 2
"""The wire format's version. Raise it when a message changes its meaning, but not for a new field with a default."""

MAX_BYTES = 256 << 20
"""The largest frame: several times the largest real message, which is a `PoolingRequest` of many long inputs."""

_PAIR = 0x92  # how MessagePack starts an array of two; a small integer after it is encoded as that one byte
_ENCODER = msgspec.msgpack.Encoder()


class Undecodable(Exception):
    """A frame is not a valid message. The error's text describes the frame, and never quotes its contents."""


class OtherVersion(Undecodable):
    """A frame has a different wire version from this process's."""


def encode(message: msgspec.Struct) -> bytes:
    return _ENCODER.encode((VERSION, message))


class Decoder:
    """Decodes frames into messages. Raises `Undecodable` for any frame that is not of the accepted types."""

    def __init__(self, accepts: Any) -> None:
        """`accepts` is the type of the messages to decode, or a union of such types."""
        pair: Any = tuple.__class_getitem__((Literal[VERSION], accepts))
        self._decode = msgspec.msgpack.Decoder(pair).decode

    def decode(self, frame: bytes) -> Any:
        try:
            return self._decode(frame)[1]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if len(frame) > 2 and frame[0] == _PAIR and VERSION != frame[1] < 0x80:
                raise OtherVersion(f"of wire version {frame[1]}, where this process has {VERSION}") from None
            raise Undecodable(f"of {len(frame)} bytes") from None
