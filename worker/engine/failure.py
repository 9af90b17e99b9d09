"""Ends one request with an error, and leaves the others running."""

import logging
import traceback

from ...protocol.generation import Delta, FinishReason, WorkerRequest

log = logging.getLogger(__name__)

NOT_FINITE = (
    "The model computed NaN or infinity for this request. Its weights or its adapter's may be damaged, or its "
    "activations may overflow float16, in which case it needs --dtype bfloat16 or float32."
)


def fail(request: WorkerRequest, error: Exception, position: int = 0) -> Delta:
    """Logs the error, and returns the attempt's last delta."""
    log.error("Attempt %d has failed: %s", request.attempt, describe(error), extra={"request_id": request.request_id})
    return Delta(request.attempt, position, [], finish=FinishReason.ERROR)


def fail_not_finite(request: WorkerRequest, position: int = 0) -> Delta:
    """Logs that the model's output is NaN or infinite, and returns the attempt's last delta, which says so too."""
    log.error("Attempt %d has failed. %s", request.attempt, NOT_FINITE, extra={"request_id": request.request_id})
    return Delta(request.attempt, position, [], finish=FinishReason.ERROR, failure=NOT_FINITE)


def describe(error: Exception) -> str:
    """The exception's type and traceback. Its message is left out, since that may quote a prompt or a token."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
