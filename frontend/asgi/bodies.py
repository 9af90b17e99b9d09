"""Reads JSON bodies into structs, with errors that name the field."""

import asyncio
import contextlib
import gc
import json
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request as HttpRequest

from ..core.errors import BodyTooLarge, ClientLeft, InvalidRequest, Unsupported

Body = TypeVar("Body", bound=msgspec.Struct)
Shape = TypeVar("Shape")

MAX_BODY_BYTES = 16 * 2**20
MAX_DEPTH = 128
"""The deepest that a body may nest. It is well short of where a recursive walk of a schema would run out of stack."""

MAX_BRACKETS = 500_000
"""The most `[` and `{` in a body, which bounds its memory: once decoded, an empty array takes twenty times its bytes.

Brackets inside strings count too, since they are counted before the body is parsed.
"""

EXPLAINED_BYTES = 256 * 2**10
"""The largest malformed body that is parsed again to name the field at fault. A larger one would stall the streams."""

INLINE_DECODED_BYTES = 256 * 2**10
"""The largest body that is decoded on the event loop. A larger one goes to a thread, so that other streams go on."""

_DEPTH_RULE = f"The body must be a JSON object that is nested at most {MAX_DEPTH} deep."

_BAD_VALUE = re.compile(rb"NaN|Infinity|\xed[\xa0-\xbf]")  # the last is a surrogate that is encoded, and not escaped
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_SURROGATE = re.compile("[\ud800-\udfff]")
_LOCATION = re.compile(r" - at (?:`key` in )?`\$\.(.+?)(?:\[\.\.\.\])?`$")  # how msgspec ends its messages
_MISSING = re.compile(r"missing required field `(.+?)`")

_decoding_thread = ThreadPoolExecutor(1)  # decoding holds the GIL, so more threads would only add to the peak of memory


async def read_body(http: HttpRequest) -> bytes:
    body = bytearray()
    while (message := await http.receive())["type"] == "http.request":
        body += message["body"]
        if len(body) > MAX_BODY_BYTES:
            raise BodyTooLarge(f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.")
        if not message["more_body"]:
            return bytes(body)
    raise ClientLeft("The client left before it had sent the body.")


async def decoded(raw: bytes, decode: Callable[[bytes], Shape]) -> Shape:
    """`decode(raw)`, which runs on a thread if the body is large."""
    if len(raw) <= INLINE_DECODED_BYTES:
        return decode(raw)
    return await asyncio.get_running_loop().run_in_executor(_decoding_thread, decode, raw)


def decode_body(
    raw: bytes, shape: type[Body], unsupported: Mapping[str, Sequence[object]], nullable: Container[str] = ()
) -> Body:
    """Decodes a JSON object into `shape`. An unknown field is ignored, and so is a null, except in those `nullable`.

    `unsupported` maps each known field that cannot be honoured to its harmless values, which ask for nothing. Any other
    value of such a field is refused.
    """
    if (brackets := raw.count(b"[") + raw.count(b"{")) > MAX_BRACKETS:
        raise BodyTooLarge(f"The body has {brackets} opening brackets and braces; the limit is {MAX_BRACKETS}.")
    try:
        fields = decode_json(raw, dict[str, Any])
    except RecursionError as error:
        raise InvalidRequest(_DEPTH_RULE) from error
    except ValueError as error:
        message = f"The body must be a JSON object in UTF-8: {error}."
        raise _name_bad_value(raw, error) or InvalidRequest(message) from error
    if brackets > MAX_DEPTH and is_deeper(fields, MAX_DEPTH):
        name = next(name for name, value in fields.items() if is_deeper(value, MAX_DEPTH - 1))
        raise InvalidRequest(f"`{name}` is too deep. {_DEPTH_RULE}", name)
    fields = {name: value for name, value in fields.items() if value is not None or name in nullable}
    for name, value in fields.items():
        if name in unsupported and value not in unsupported[name]:
            instead = "".join(f", or send {json.dumps(harmless)}" for harmless in unsupported[name][:1])
            raise Unsupported(f"This server does not support `{name}`. Leave it out{instead}.", name)
    return convert(fields, shape)


def convert(fields: object, shape: type[Body], place: str = "") -> Body:
    """Converts decoded JSON into `shape`. An error names the field by its path, which starts with `place`."""
    try:
        return msgspec.convert(fields, shape, str_keys=True)
    except msgspec.ValidationError as error:
        path = [found[1] for pattern in (_LOCATION, _MISSING) if (found := pattern.search(str(error)))]
        field = ".".join(filter(None, [place, *path]))
        raise InvalidRequest(f"`{field}` is not valid. {_LOCATION.sub('', str(error))}.", field) from error


def decode_json(raw: bytes, shape: type[Shape]) -> Shape:
    """Decodes JSON into `shape`, with U+FFFD for each escaped surrogate that lacks its other half.

    JavaScript writes one when it cuts a text in the middle of an emoji, and then sends it again with every turn.
    """
    try:
        return msgspec.json.decode(raw, type=shape)
    except ValueError:
        if not re.search(rb"\\u[dD][89a-fA-F]", raw):
            raise
    unambiguous = raw.replace(rb"\\", rb"\u005c")  # so that every backslash starts an escape
    return msgspec.json.decode(_LONE_SURROGATE.sub("\ufffd".encode(), unambiguous), type=shape)


def is_deeper(value: object, depth: int) -> bool:
    """Whether decoded JSON is nested more than `depth` deep.

    It walks a level at a time with `gc.get_referents`, which runs in C and finds nothing inside a string or a number.
    """
    level = [value]
    for _ in range(depth):
        if not (level := gc.get_referents(*level)):
            return False
    return not {list, dict}.isdisjoint(map(type, level))


def _name_bad_value(raw: bytes, error: ValueError) -> InvalidRequest | None:
    """An error that names the field with a non-finite number or a lone surrogate, if the body has one.

    Python's clients write such values, and msgspec refuses them without naming the field. The standard library's parser
    accepts them, so only a body that may hold one is parsed again, to find its `param`.
    """
    if len(raw) > EXPLAINED_BYTES or not (_BAD_VALUE.search(raw) or "out of range" in str(error)):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        lenient = json.loads(raw)
        for field, flaw in _flaws(lenient if isinstance(lenient, dict) else {}, ""):
            return InvalidRequest(f"`{field}` holds {flaw}.", field)
    return None


def _flaws(value: object, path: str) -> Iterator[tuple[str, str]]:
    """Yields the path and a description of each non-finite number and lone surrogate in decoded JSON."""
    match value:
        case float() if not math.isfinite(value):
            yield path, f"{value}, which is not a finite number"
        case str() if surrogate := _SURROGATE.search(value):
            yield path, f"the lone surrogate U+{ord(surrogate[0]):X}, which is not a character"
        case list():
            for index, item in enumerate(value):
                yield from _flaws(item, f"{path}[{index}]")
        case dict():
            for key, item in value.items():
                yield from _flaws(key, path)
                yield from _flaws(item, f"{path}.{key}" if path else key)
