"""Logs unexpected exceptions without their messages, which may quote a user's prompt or key."""

import logging
import traceback
from collections.abc import Callable
from typing import TypeVar

log = logging.getLogger(__name__)

Message = TypeVar("Message")


def log_errors(handle: Callable[[Message], None], message: Message) -> None:
    """Calls `handle(message)` and logs any exception, so that a failure loses only that message."""
    try:
        handle(message)
    except Exception as error:
        log.error("Failed to handle a message:\n%s", trace(error))


def trace(error: BaseException) -> str:
    """Formats a traceback with each exception's type but not its message, which may quote a prompt or a key."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return "\nwhich led to:\n".join(
        "".join(traceback.format_tb(each.__traceback__)) + type(each).__qualname__ for each in reversed(chain)
    )
