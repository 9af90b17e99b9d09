"""Reads named keys, from a config file's `[[keys]]` tables and from `--api-key-file`, and makes new ones.

No message here quotes a word that may be a key.
"""

import difflib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import typer
from msgspec import Meta

from ...frontend.keys import ANONYMOUS, NamedKey, Rights, key_digest
from ...protocol.checkpoint import read_text
from ...protocol.errors import SetupError
from ...protocol.secret import new_secret
from .config_files import read_keys

_HASH_PREFIX = "sha256:"
_KEY = re.compile("[!-~]+")
_LOOKS_HASHED = re.compile(r"sha-?\d+[:=]", re.IGNORECASE)
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_NAME_RULE = "up to 64 letters, digits and . _ @ -, starting with a letter or a digit"
_RESERVED_NAME = re.compile(rf"{ANONYMOUS}|(api|admin)-key-\d+")

_Text = Annotated[str, Meta(min_length=1)]
_Limit = Annotated[int, Meta(ge=1, le=10**15)]
_LIMIT_RULE = "a whole number above 0. For no limit, leave it out"


class KeyField(NamedTuple):
    """A field of a `[[keys]]` table. `make docs` lists them in docs/tenants.md."""

    kind: Any
    wanted: str  # the words for `kind`, in an error
    meaning: str


FIELDS = {
    "name": KeyField(
        str,
        "a string",
        "Its name in logs and metrics. The name keeps its usage, limits and cache when the key is replaced.",
    ),
    "key": KeyField(
        str | Annotated[list[str], Meta(min_length=1)],
        "a string, or a list of strings",
        "The key, or `sha256:` and its hash in hexadecimal. Give a list while you replace a key.",
    ),
    "weight": KeyField(
        Annotated[float, Meta(ge=0.001, le=1000)],
        "a number from 0.001 to 1000",
        "Its share of a busy fleet's tokens, relative to other keys.",
    ),
    "best-priority": KeyField(
        Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)], "a whole number", "The lowest `priority` that it may ask for."
    ),
    "models": KeyField(
        tuple[_Text, ...],
        "a list of models' names",
        "If given, the only models and adapters that it may use, where `*` matches anything. Others get a 404.",
    ),
    "cache-group": KeyField(
        _Text, "a name", "Keys of one group share cached prefixes, and so can tell what each other has asked."
    ),
    "admin": KeyField(bool, "true or false", "It may change the fleet, like an `--admin-key`."),
    "monitor": KeyField(
        bool,
        "true or false",
        "It sees all of `/metrics` and `/fleet`, as Prometheus must. Others see their usage and their models' totals.",
    ),
    "max-concurrent-requests": KeyField(_Limit, _LIMIT_RULE, "A limit on its open requests, whatever their `n`."),
    "tokens-per-minute": KeyField(_Limit, _LIMIT_RULE, "A limit on its prompt and generated tokens, cached or not."),
}

_NUMBERS = ("weight", "best-priority", "max-concurrent-requests", "tokens-per-minute")


class Keys(NamedTuple):
    plain: list[str]  # each is like a key of --api-key
    named: list[NamedKey]


def read_key_file(path: Path) -> Keys:
    """Reads `[[keys]]` tables if the file's name ends as TOML's or YAML's does, and otherwise one key a line."""
    if path.suffix.lower() in (".toml", ".yaml", ".yml"):
        contents = read_keys(path)
        if contents.keys() - {"keys"}:
            raise SetupError(f"{path} may have only `keys`: a table for each key, under the line [[keys]] in TOML.")
        found = Keys([], parse_keys(contents.get("keys", []), path))
    else:
        found = Keys(_listed_keys(path), [])
    if not any(found):
        raise SetupError(f"{path} has no key. Add one, or leave out --api-key-file to serve without keys.")
    return found


def parse_keys(tables: object, path: Path) -> list[NamedKey]:
    """Checks and converts the value of `keys` in the file at `path`."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SetupError(f"{path} must give each of its keys a table of its own, under the line [[keys]] in TOML.")
    return [_named_key(table, f"{path} in key {number}") for number, table in enumerate(tables, 1)]


def check_distinct(named: Sequence[NamedKey], plain: Sequence[str]) -> None:
    """Refuses two tenants with one name or one key, and a name that is a key, since names are logged."""
    owners = dict.fromkeys((key_digest(key.encode()) for key in plain), "a key with no name")
    for each in named:
        for digest in each.digests:
            owners.setdefault(digest, repr(each.name))
    if any(key_digest(each.name.encode()) in owners for each in named):
        raise SetupError("A key's name is itself a key. Change one of them, since names are shown in logs and metrics.")
    names = set()
    for each in named:
        if each.name in names:
            raise SetupError(f"Two keys are named {each.name!r}. To give one name several keys, list them in `key`.")
        names.add(each.name)
        for digest in each.digests:
            if owners[digest] != repr(each.name):
                raise SetupError(f"{each.name!r} has the same key as {owners[digest]}. Give each a key of its own.")


def key(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What logs and metrics will call it.")],
    stdin: Annotated[bool, typer.Option("--stdin", help="Hash the key on standard input, and make none.")] = False,
) -> None:
    """Make a named key.

    It prints a table for --api-key-file, with the key's hash. The key itself goes to standard error.
    """
    _check_name(name, "The key")
    secret = sys.stdin.buffer.read().strip().decode("latin-1") if stdin else new_secret()
    if not _KEY.fullmatch(secret):
        raise SetupError("Standard input must have one key, of printable ASCII characters with no space.")
    print(f'\n[[keys]]\nname = "{name}"\nkey = "{_HASH_PREFIX}{key_digest(secret.encode()).hex()}"')
    if not stdin:
        print(f"The key of {name}, which is stored nowhere: {secret}", file=sys.stderr)


def _listed_keys(path: Path) -> list[str]:
    """The keys of a file in llama.cpp's format: one a line. Blank lines and comments are passed over."""
    keys = []
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        # A line of TOML, YAML or JSON would otherwise become a key that anyone can guess.
        if not _KEY.fullmatch(line) or re.match(r"""[\[{"']|---$|keys[:=]""", line) or _LOOKS_HASHED.match(line):
            raise SetupError(
                f"Line {number} of {path} is not one plain key, of printable ASCII with no space or quotes. For named "
                "or hashed keys, write [[keys]] tables in a file whose name ends in .toml, or the same in .yaml."
            )
        keys.append(line)
    return keys


def _named_key(table: dict[str, Any], place: str) -> NamedKey:
    fields: dict[str, Any] = {"monitor": False}
    for spelling, value in table.items():
        if (field := spelling.replace("_", "-")) not in FIELDS:
            close = difflib.get_close_matches(field.lower(), FIELDS, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "A flag of a config file goes above the first table."
            raise SetupError(f"{place} has an unknown field. {hint} The fields are: {', '.join(FIELDS)}.")
        if field != spelling and field in table:
            raise SetupError(f"{place} sets {field} twice, under two spellings. Keep one.")
        kind, wanted, _ = FIELDS[field]
        if field in _NUMBERS and isinstance(value, str):
            value = value.replace("_", "")
        try:
            fields[field.replace("-", "_")] = msgspec.convert(value, kind, strict=False)  # YAML's scalars are text
        except msgspec.ValidationError:
            raise SetupError(f"{place} must give {field} {wanted}.") from None
    if missing := [field for field in ("name", "key") if field not in fields]:
        raise SetupError(f"{place} has no {missing[0]}. `tokenyard key NAME` prints a whole table.")
    name, keys = fields.pop("name"), fields.pop("key")
    _check_name(name, place)
    digests = tuple(_digest(each, place) for each in ([keys] if isinstance(keys, str) else keys))
    return NamedKey(name, digests, Rights(**fields))


def _check_name(name: str, place: str) -> None:
    if not _NAME.fullmatch(name):
        raise SetupError(f"{place} needs a name of {_NAME_RULE}.")
    if _RESERVED_NAME.fullmatch(name):
        raise SetupError(f"{place} has the name {name!r}, which is for callers with no named key. Choose another.")


def _digest(text: str, place: str) -> bytes:
    """The digest of a key that is written either as it is or as its hash."""
    if not _LOOKS_HASHED.match(text):
        if not _KEY.fullmatch(text):
            raise SetupError(f"{place} needs a key of one or more printable ASCII characters, with no space.")
        return key_digest(text.encode())
    if not re.fullmatch(f"{_HASH_PREFIX}[0-9a-f]{{64}}", text.lower()):
        raise SetupError(f"{place} has a malformed hash. Write {_HASH_PREFIX} and 64 hexadecimal digits.")
    if (digest := bytes.fromhex(text[len(_HASH_PREFIX) :])) == key_digest(b""):
        raise SetupError(f"{place} has the hash of an empty key, as an unset variable gives. Hash the key again.")
    return digest
