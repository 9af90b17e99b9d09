"""Bounds an answer by the product of its prompts, choices, tokens and alternatives, where no one field is too large."""

from .errors import InvalidRequest

MAX_ANSWER_BYTES = 2**30
"""The most of an answer, as `token_bytes` counts it, that a frontend may have to hold before it can send any."""

_LOGPROB_BYTES = 27  # a usual token's text and its logprob, in the tersest dialect's JSON
_TEXT_BYTES = 4


def token_bytes(alternatives: int | None) -> int:
    """About the least that one token adds to an answer, with that many `alternatives`, or with no logprobs."""
    return _TEXT_BYTES if alternatives is None else (2 + alternatives) * _LOGPROB_BYTES


def check_answer_size(size_bytes: int, advice: str, field: str) -> None:
    if size_bytes > MAX_ANSWER_BYTES:
        message = f"The answer comes to {size_bytes} bytes or more; the limit is {MAX_ANSWER_BYTES}. {advice}"
        raise InvalidRequest(message, field)
