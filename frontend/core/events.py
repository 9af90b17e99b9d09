"""The events of a running request, which every API dialect translates into its own response.

The stream has each choice's content deltas and then its `Finish`, and ends with the request's `Usage`. A failure is not
an event: it is raised, so it can never be mistaken for a finish.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Self, TypeAlias

from msgspec import Struct, msgpack

from ...protocol.generation import FinishReason, TokenLogprobs

_NO_ALTERNATIVES = msgpack.encode([])


class DecodedToken(Struct, frozen=True):
    """A token decoded alone. If it holds only part of a character, `text` has U+FFFD and `utf8` the real bytes."""

    token: int
    text: str
    utf8: bytes


class ScoredToken(Struct, frozen=True, gc=False):
    """A token with its logprob and its likeliest alternatives."""

    decoded: DecodedToken
    offset: int  # where it starts in the choice's text, in characters
    logprob: float | None  # None if not asked for, and for the first token of a prompt
    packed_top: bytes  # `top` as msgpack, since objects would take seven times the memory
    decode: Callable[[int], DecodedToken]

    @classmethod
    def of(cls, token: int, offset: int, logprobs: TokenLogprobs | None, decode: Callable[[int], DecodedToken]) -> Self:
        if logprobs is None:
            return cls(decode(token), offset, None, _NO_ALTERNATIVES, decode)
        return cls(decode(token), offset, logprobs.logprob, msgpack.encode(logprobs.top), decode)

    @property
    def top(self) -> list[tuple[DecodedToken, float]]:
        """The alternatives with their logprobs, likeliest first."""
        return [(self.decode(token), logprob) for token, logprob in msgpack.decode(self.packed_top)]


class RankedToken(Struct, frozen=True):
    """One candidate for a position in the prompt."""

    decoded: DecodedToken
    logprob: float
    rank: int  # 1 for the likeliest


class Usage(Struct, frozen=True):
    """Token counts and timings. As an event it covers the whole request; inside another event, only that choice."""

    prompt_tokens: int  # each prompt counts once, whatever `n` is
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # included in `completion_tokens`
    prompt_s: float = 0.0  # from the request's arrival to its first token
    completion_s: float = 0.0  # from its first token to its last


class Text(Struct, frozen=True, gc=False):
    """A delta of a choice's content.

    The text may lag behind its tokens, because it is held back while it could be part of a character or a stop string.
    """

    choice: int
    text: str
    tokens: Collection[ScoredToken] | None = None  # if logprobs were asked for, or the request has `report_tokens`
    usage: Usage | None = None  # the choice's usage so far, if the request has `report_tokens`


class Reasoning(Struct, frozen=True):
    """A delta of a choice's reasoning."""

    choice: int
    text: str


class ToolCall(Struct, frozen=True):
    """The start of a tool call. The rest of its arguments follows in `Arguments` events."""

    choice: int
    index: int  # among the choice's calls
    id: str
    name: str
    text: str  # its arguments in JSON, or the start of them


class Arguments(Struct, frozen=True):
    """A delta of the JSON arguments of the choice's latest tool call."""

    choice: int
    index: int
    text: str


class Prefilled(Struct, frozen=True):
    """The prompt's token counts, sent with a choice's first token for dialects that report them at the start."""

    prompt_tokens: int
    cached_tokens: int


class PromptFacts(Struct, frozen=True, eq=False):
    """The details of one prompt that its request asked for. All the prompt's choices share this object."""

    tokens: list[int] | None
    text: str | None
    logprobs: Iterable[list[RankedToken]] | None  # for each token but the first: itself, then its alternatives
    echo: str | None  # goes before each choice's text
    echoed_tokens: Iterable[ScoredToken] | None  # go before each choice's tokens, if it has logprobs
    choices: int  # how many share it


class PromptDetails(Struct, frozen=True):
    """The facts of a choice's prompt, if the request asked for any. It precedes the choice's content."""

    choice: int
    facts: PromptFacts


class UsageUpdate(Struct, frozen=True):
    """A choice's usage so far. If the request has `running_usage`, it precedes the events of each worker delta."""

    choice: int
    usage: Usage


class Finish(Struct, frozen=True):
    """The last event of a choice, with the reason why it ended."""

    choice: int
    reason: FinishReason
    usage: Usage
    prompt: list[int]
    max_model_len: int
    called: bool = False  # the choice ended by itself and has tool calls, all of them complete
    stop_string: str | None = None
    stop_token: int | None = None  # one of the request's own; never an end-of-sequence token

    @property
    def filled_context(self) -> bool:
        """Whether the choice was cut off by the end of the context."""
        length = self.usage.prompt_tokens + self.usage.completion_tokens
        return self.reason is FinishReason.LENGTH and length >= self.max_model_len


ContentDelta: TypeAlias = Text | Reasoning | ToolCall | Arguments
Event: TypeAlias = ContentDelta | Prefilled | PromptDetails | UsageUpdate | Finish | Usage
