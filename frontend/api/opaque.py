"""The opaque strings that clients send back unchanged: a signature, or `encrypted_content`.

A frontend keeps nothing, so such a string holds its text itself. It is encoded and not encrypted: a client can read or
forge one, which gains it nothing that a message would not.
"""

import base64

_VERSION = b"tokenyard/1:"


def pack(text: str) -> str:
    return base64.b64encode(_VERSION + text.encode()).decode()


def unpack(opaque: str | None) -> str | None:
    """The text that `pack` was given, or None for any other string, such as another provider's."""
    try:
        packed = base64.b64decode(opaque or "", validate=True)
        return packed.removeprefix(_VERSION).decode() if packed.startswith(_VERSION) else None
    except ValueError:
        return None
