"""The wire format: each message is one frame, which holds the MessagePack array [VERSION, message]."""

from typing import Any, Final, Literal

import msgspec

VERSION: Final = 2
"""The wire format's version. Raise it when a message changes its meaning, but not for a new field with a default."""

_RELEASES = {1: "Tokenyard 0.1"}  # by the wire version that they had

MAX_BYTES = 256 << 20
"""The largest frame: several times the largest real message, which is a `PoolingRequest` of many long inputs."""

_PAIR = 0x92  # how MessagePack starts an array of two; a small integer after it is encoded as that one byte
_ENCODER = msgspec.msgpack.Encoder()

VERSION_FRAME = _ENCODER.encode((VERSION, None))
"""A frame with no message. It is the answer to a peer of another version, which can then log both versions too."""


class Undecodable(Exception):
    """A frame is not a valid message. The error's text describes the frame, and never quotes its contents."""


class OtherVersion(Undecodable):
    """A frame has a different wire version from this process's."""


def encode(message: msgspec.Struct) -> bytes:
    return _ENCODER.encode((VERSION, message))


def other_version(frame: bytes) -> int | None:
    """The frame's wire version, if it has one that is not this process's."""
    return frame[1] if len(frame) > 2 and frame[0] == _PAIR and VERSION != frame[1] < 0x80 else None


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
            if (version := other_version(frame)) is None:
                raise Undecodable(f"of {len(frame)} bytes") from None
            release = _RELEASES.get(version, "another release")
            raise OtherVersion(f"from {release}, of wire version {version}, where this process has {VERSION}") from None
