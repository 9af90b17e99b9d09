"""Ends one attempt, and no other, for an exception that it has caused."""

import logging
import traceback

from ...protocol.generation import Delta, FinishReason, WorkerRequest

log = logging.getLogger(__name__)


def fail(request: WorkerRequest, error: Exception, position: int = 0) -> Delta:
    """Logs the error, and gives the attempt's last delta."""
    log.error("Attempt %d has failed: %s", request.attempt, describe(error), extra={"request_id": request.request_id})
    return Delta(request.attempt, position, [], finish=FinishReason.ERROR)


def describe(error: Exception) -> str:
    """Its kind and where it was raised. Its message is left out, since that may quote a prompt or a token."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
