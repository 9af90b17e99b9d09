"""How a bug is written to the log by a process that handles users' text."""

import logging
import traceback
from collections.abc import Callable
from typing import TypeVar

log = logging.getLogger(__name__)

Message = TypeVar("Message")


def log_errors(handle: Callable[[Message], None], message: Message) -> None:
    """A failure costs that one message."""
    try:
        handle(message)
    except Exception as error:
        log.error("Failed to handle a message:\n%s", trace(error))


def trace(error: BaseException) -> str:
    """A traceback with each exception's type but not its message, which may quote a prompt or a key."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return "\nwhich led to:\n".join(
        "".join(traceback.format_tb(each.__traceback__)) + type(each).__qualname__ for each in reversed(chain)
    )
