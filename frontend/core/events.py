"""The one stream that every dialect translates from: each choice's deltas and its `Finish`, and lastly the `Usage`.

A failure is not an event. It is raised, so it can never be taken for a finish.
"""

from typing import TypeAlias

from msgspec import Struct

from ...protocol.generation import FinishReason


class DecodedToken(Struct, frozen=True):
    """One token on its own. Where it holds only part of a character, `text` has U+FFFD and `utf8` the true bytes."""

    token: int
    text: str
    utf8: bytes


class ScoredToken(Struct, frozen=True):
    decoded: DecodedToken
    offset: int  # where it starts in the choice's text, in characters
    logprob: float | None  # None if not asked for, and for the first token of a prompt
    top: list[tuple[DecodedToken, float]]  # likeliest first


class Usage(Struct, frozen=True):
    """Of the whole request, as an event. A `Finish` has one for its own choice."""

    prompt_tokens: int  # each prompt counts once, whatever `n` is
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion's
    prompt_s: float = 0.0  # from the request's arrival to its first token
    completion_s: float = 0.0  # from there to its last


class Text(Struct, frozen=True):
    """Text may lag behind its tokens, while it could be part of a character or of a stop string."""

    choice: int
    text: str
    tokens: list[ScoredToken] | None = None  # if logprobs were asked for, or the request is itemised
    usage: Usage | None = None  # the choice's so far, if the request is itemised


class Reasoning(Struct, frozen=True):
    choice: int
    text: str


class ToolCall(Struct, frozen=True):
    choice: int
    index: int  # among the choice's calls
    id: str
    name: str
    text: str  # its arguments in JSON, or the start of them


class Arguments(Struct, frozen=True):
    """More of the latest call's."""

    choice: int
    index: int
    text: str


class Prefilled(Struct, frozen=True):
    """Comes with a choice's first token, for a dialect that reports on the prompt at the start."""

    prompt_tokens: int
    cached_tokens: int


class UsageUpdate(Struct, frozen=True):
    """A choice's usage so far. It comes before the events of each delta, if the request has `running_usage`."""

    choice: int
    usage: Usage


class Finish(Struct, frozen=True):
    choice: int
    reason: FinishReason
    usage: Usage
    prompt: list[int]
    max_model_len: int
    called: bool = False  # it was not cut off, it has calls, and all of them are whole
    stop_string: str | None = None


ContentDelta: TypeAlias = Text | Reasoning | ToolCall | Arguments
Event: TypeAlias = ContentDelta | Prefilled | UsageUpdate | Finish | Usage
