"""Turns an exception that one request caused into the end of that request alone."""

import logging
import traceback

from ...protocol.generation import Delta, FinishReason, WorkerRequest

log = logging.getLogger(__name__)


def fail(request: WorkerRequest, error: Exception, position: int = 0) -> Delta:
    """Logs the error, and returns the attempt's last delta."""
    log.error("Attempt %d has failed: %s", request.attempt, describe(error), extra={"request_id": request.request_id})
    return Delta(request.attempt, position, [], finish=FinishReason.ERROR)


def describe(error: Exception) -> str:
    """The exception's type and traceback. Its message is left out, since that may quote a prompt or a token."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
