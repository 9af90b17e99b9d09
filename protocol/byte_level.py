"""The alphabet of a byte-level BPE vocabulary, which spells each byte as one visible character."""

_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]

CHAR_OF_BYTE = {byte: chr(byte) for byte in range(0x100)} | {byte: chr(0x100 + n) for n, byte in enumerate(_INVISIBLE)}
"""A visible character of Latin-1 stands for its own byte. The other bytes take the characters from U+0100 on."""
