"""Recovers the bytes of a token that holds only part of a character, which `tokenizers` decodes to U+FFFD.

llguidance's `decode_bytes` is no substitute. It cannot read a WordPiece tokenizer, it gives no bytes for the token of
the byte 0xFF, and it leaves out the decoder's changes to added tokens.
"""

import re

from ...protocol.byte_level import CHAR_OF_BYTE

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's piece for one byte
_BYTE_OF = {char: byte for byte, char in CHAR_OF_BYTE.items()}


def piece_bytes(piece: str) -> bytes | None:
    """The bytes of a vocabulary's piece in byte-fallback or byte-level notation, or None if it is in neither."""
    if byte := _BYTE_FALLBACK.fullmatch(piece):
        return bytes.fromhex(byte[1])
    if _BYTE_OF.keys() >= set(piece):
        return bytes(_BYTE_OF[char] for char in piece)
    return None
