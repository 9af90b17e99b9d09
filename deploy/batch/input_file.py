"""Reads a batch's requests. The file is checked whole before any is sent, and is read again as they are sent."""

import hashlib
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ...frontend.asgi.bodies import decode_json
from ...protocol.errors import SetupError
from ..console.terminal import one_line

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"),
    *("/v1/score", "/score", "/v1/rerank", "/v2/rerank", "/rerank"),
)

RESULT_ID_PREFIX = "batch_req_1_"
"""How a result's id begins. The number is the version of the output's format."""

_MOST_PROBLEMS = 5


class Request(Struct, frozen=True):
    """One line of the file."""

    custom_id: Annotated[str, Meta(min_length=1)]
    url: str
    body: dict[str, Any]
    method: str = "POST"

    @property
    def result_id(self) -> str:
        """The id of this request's result. It is a hash of the request, so an output shows which input it answers."""
        contents = msgspec.json.encode([self.custom_id, self.url, self.body])
        return RESULT_ID_PREFIX + hashlib.blake2b(contents, digest_size=12).hexdigest()


class Entry(NamedTuple):
    """What is kept in memory of a request."""

    line: int
    result_id: str


class InputFile:
    """A batch file in which every line is a request. Opening one that is not raises `SetupError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}  # by `custom_id`, in the file's order
        self.models: set[str | None] = set()  # those that the requests ask for; None where one names none
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file. The input is read twice, so save it to one.")
        problems, count = [], 0
        for number, line in self._lines():
            try:
                self._add(number, _parse(line))
            except ValueError as error:
                if (count := count + 1) <= _MOST_PROBLEMS:
                    problems.append(f"Line {number}: {one_line(str(error))[:300]}.")
        if count:
            more = f" And {count - _MOST_PROBLEMS:,} more." if count > _MOST_PROBLEMS else ""
            raise SetupError(f"Nothing was sent, since {path} has bad lines. {' '.join(problems)}{more}")
        if not self.entries:
            raise SetupError(f"{path} has no requests.")

    def requests(self, without: Container[str]) -> Iterator[Request]:
        """Reads the requests again, one at a time, but for those whose `custom_id` is in `without`."""
        changed = SetupError(f"{self.path} changed during the run. Run the command again, to carry on with it.")
        try:
            for (_, line), (custom_id, entry) in zip(self._lines(), self.entries.items(), strict=True):
                if custom_id not in without:
                    if (request := _parse(line)).result_id != entry.result_id:
                        raise changed
                    yield request
        except ValueError as error:
            raise changed from error

    def _add(self, number: int, request: Request) -> None:
        if earlier := self.entries.get(request.custom_id):
            raise ValueError(f"line {earlier.line} has the custom_id {request.custom_id!r} too, and each must differ")
        self.entries[request.custom_id] = Entry(number, request.result_id)
        model = request.body.get("model")
        self.models.add(model if model and isinstance(model, str) else None)

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number."""
        try:
            with self.path.open(encoding="utf-8") as file:
                for number, line in enumerate(file, 1):
                    if text := line.removeprefix("\ufeff").strip():  # files that were joined each have their BOM
                        yield number, text
        except OSError as error:
            raise SetupError(f"Cannot read {self.path}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            raise SetupError(f"{self.path} is not UTF-8 text. Save it as UTF-8, and not compressed.") from error


def _parse(line: str) -> Request:
    """Parses a line. Raises `ValueError`, with the reason, if it is no request that a batch can hold."""
    try:
        request = decode_json(line.encode(), Request)
    except msgspec.ValidationError as error:
        raise ValueError(f"it must be an object with custom_id, url and body ({error})") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it must be one whole JSON object ({error})") from error
    if request.method.upper() != "POST":
        raise ValueError(f"the method is {request.method!r}, and must be POST")
    if request.url not in ROUTES:
        raise ValueError(f"the url is {request.url!r}, and must be one of {', '.join(ROUTES)}")
    if request.body.get("stream"):
        raise ValueError("a batch's answers are written whole, so leave out `stream`")
    return request
