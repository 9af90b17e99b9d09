"""How every dialect shows a model the parts of a history that are not plain text.

Clients send the whole history with each turn, so one refused part would fail every later turn too. A part is therefore
refused only in the newest message, which its sender can still change.
"""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET

from ..asgi.bodies import MAX_DEPTH, is_deeper
from ..core.errors import Unsupported
from ..images.loading import ImageUrl
from ..structured.parsing.values import decode
from ..text.chat_template import INSTRUCTION_ROLES, ChatMessage, PastCall, PastFunction
from ..text.image_marks import image_mark

_SUMMARY_HEADING = "The conversation so far has been replaced by this summary of it:"


def newest_index(roles: Sequence[str | None]) -> int | None:
    """The index of the newest message, or None if that follows a tool's result.

    What agents add by themselves does not count: instructions, and the message in which they attach a result's images.
    """
    spoken = [index for index, role in enumerate(roles) if role not in INSTRUCTION_ROLES]
    if len(spoken) > 1 and roles[spoken[-2]] == "tool":
        return None
    return spoken[-1] if spoken else len(roles) - 1


def unreadable(kind: str, field: str, newest: bool) -> str:
    """The note that takes the place of a part that the model cannot read. In the `newest` message, it is refused."""
    if newest:
        raise Unsupported(f"`{field}` is of type {kind!r}, which this model cannot read.", field)
    return f"[Content of type {kind} is left out here, since you cannot read it.]"


class Attachments:
    """Collects a conversation's images while its messages are converted."""

    def __init__(self, takes_images: bool) -> None:
        self.takes_images = takes_images
        self.image_urls: list[ImageUrl] = []

    def image(self, url: object, kind: str, field: str, newest: bool) -> str:
        """Records an image and returns its mark. Returns a note instead if the model takes none or there is no URL."""
        if not self.takes_images:
            return unreadable(kind, field, newest)
        if not isinstance(url, str):
            if newest:
                raise Unsupported(f"`{field}` has no image's data or URL. This server stores no files.", field)
            return unreadable(kind, field, newest)
        self.image_urls.append(ImageUrl(url, field))
        return image_mark(len(self.image_urls) - 1)


TEXT_ONLY = Attachments(takes_images=False)
"""For places where no model is shown an image, such as reasoning."""


def summary_message(summary: str) -> ChatMessage:
    """The message that stands for the part of a conversation that has been compacted."""
    return ChatMessage("user", f"{_SUMMARY_HEADING}\n\n{summary}")


def past_call(call_id: str | None, name: str, arguments: object) -> PastCall:
    """A tool call in the history, whose arguments are decoded JSON or the text of it.

    Templates need an object, but a client sends back whatever the model wrote. So anything else is wrapped in one.
    """
    value = decode(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    if value in (None, "", []):
        value = {}
    elif value is UNSET or not isinstance(value, dict) or is_deeper(value, MAX_DEPTH):
        value = {"invalid_json": arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)}
    return PastCall(call_id, PastFunction(name, value))


def as_text(record: object) -> str:
    """A provider's own record, such as the results of a search, as JSON with its binary and encrypted parts removed."""
    return record if isinstance(record, str) else json.dumps(_legible(record), ensure_ascii=False)


def _legible(value: Any) -> Any:
    match value:
        case {"type": "base64"}:
            return {key: each for key, each in value.items() if key != "data"}
        case dict():
            kept = [key for key in value if value[key] is not None and not key.startswith("encrypted_")]
            return {key: _legible(value[key]) for key in kept}
        case list():
            return list(map(_legible, value))
        case str() if value.startswith("data:") and ";base64," in value:
            return value.partition(";")[0]
    return value
