"""The one stream that every dialect translates from: each choice's `Text`s and its `Finish`, and lastly the `Usage`.

A failure is not an event. It is raised, so it can never be taken for a finish.
"""

from typing import TypeAlias

from msgspec import Struct

from ..protocol.generation import FinishReason
from .text.tokenizer import Spelling


class ScoredToken(Struct, frozen=True):
    spelling: Spelling
    offset: int  # where it starts in the choice's text, in characters
    logprob: float | None  # None for the first token of a prompt
    top: list[tuple[Spelling, float]]  # likeliest first


class Text(Struct, frozen=True):
    """Text may lag behind its tokens, while it could be part of a character or of a stop string."""

    choice: int
    text: str
    tokens: list[ScoredToken] | None = None  # if logprobs were asked for


class Finish(Struct, frozen=True):
    choice: int
    reason: FinishReason


class Usage(Struct, frozen=True):
    prompt_tokens: int  # each prompt counts once, whatever `n` is
    cached_tokens: int
    completion_tokens: int


Event: TypeAlias = Text | Finish | Usage
