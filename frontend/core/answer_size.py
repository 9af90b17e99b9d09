"""Limits the size of an answer. Each field may be within its own limit while their product is far too large."""

from .errors import InvalidRequest

MAX_ANSWER_BYTES = 2**30
"""How much of an answer a frontend will hold before it can send any, as `bytes_per_token` estimates it."""

_LOGPROB_BYTES = 27  # a usual token's text and its logprob, in the tersest dialect's JSON
_TEXT_BYTES = 4


def bytes_per_token(alternatives: int | None) -> int:
    """A low estimate of one token's bytes in an answer. `alternatives` is None if there are no logprobs."""
    return _TEXT_BYTES if alternatives is None else (2 + alternatives) * _LOGPROB_BYTES


def check_answer_size(size_bytes: int, advice: str, field: str) -> None:
    if size_bytes > MAX_ANSWER_BYTES:
        message = f"The answer comes to {size_bytes} bytes or more; the limit is {MAX_ANSWER_BYTES}. {advice}"
        raise InvalidRequest(message, field)
