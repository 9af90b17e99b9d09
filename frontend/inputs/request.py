"""The internal request that every API dialect translates to. `planning.py` turns it into requests to workers."""

from typing import Literal, TypeAlias

from msgspec import Struct

from ...protocol.generation import Sampling, Tenant
from ..core.answer_size import bytes_per_token
from ..structured.grammar.constraint import Constraint
from ..text.infill import FimPrompt
from ..text.lines import LineLimits
from ..text.repetition import RepetitionLimits
from .conversation import Conversation

PromptInput: TypeAlias = str | list[int] | Conversation | FimPrompt


class Truncation(Struct, frozen=True):
    """How to shorten a prompt that is too long. The special tokens that are added around a text stay."""

    max_tokens: int | None  # None leaves just enough of the context for the answer's `max_tokens`
    side: Literal["left", "right"]  # the end that loses tokens


class Request(Struct, frozen=True, kw_only=True):
    """A request for generation, in any dialect.

    The dialect has checked each value on its own. `plan` checks what depends on the model or on another value.
    """

    prompts: list[PromptInput]  # a conversation is always the only prompt
    prompt_field: str  # the dialect's name for the prompts, for errors
    sampling: Sampling
    seed: int | None = None
    n: int = 1
    add_special_tokens: bool | None = None  # None gives a text its BOS, and leaves a chat's to the template
    parse_special: bool = False  # the text of a conversation can make control tokens
    truncation: Truncation | None = None
    max_tokens: int | None = None  # None is the model's default, or else the rest of the context
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop_strings: list[str] | None = None  # None is the model's default
    stop_tokens: list[int] = []
    keeps_stop: bool = False  # the text ends with the stop string or stop token
    lines: LineLimits | None = None
    repetition: RepetitionLimits | None = None
    allowed_tokens: list[int] | None = None
    bad_words: list[str] = []
    thinking_budget: int | None = None  # the most tokens of reasoning, between its tags
    include_reasoning: bool = True  # if not, there are no `Reasoning` events
    logprobs: int | None = None  # how many alternatives to report with each token
    logprob_tokens: list[int] = []  # the alternatives to report, in place of the likeliest
    after_sampling: bool = False  # the logprobs are those that the token was sampled with, and not the model's own
    report_tokens: bool = False  # each `Text` has its tokens and the usage so far
    running_usage: bool = False  # a `UsageUpdate` comes before the events of each delta
    stream_interval: int = 1  # the least tokens that a choice's events cover, except its first and its last
    prompt_logprobs: int | None = None  # alternatives for each token; this and the next two ask for `PromptDetails`
    report_prompt_tokens: bool = False
    report_prompt_text: bool = False
    echo: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""
    tenant: Tenant = Tenant()
    priority: int = 0
    constraint: Constraint | None = None

    @property
    def bytes_per_token(self) -> int:
        """A low estimate of the bytes that each generated token adds to the answer."""
        return bytes_per_token(len(self.logprob_tokens) or self.logprobs)

    @property
    def has_prompt_details(self) -> bool:
        """Whether the answer reports on its prompts: their echo, token ids, text or logprobs."""
        return self.echo or self.report_prompt_tokens or self.report_prompt_text or self.prompt_logprobs is not None

    @property
    def constrained(self) -> bool:
        """Whether the answer is held to a grammar, by a constraint or by forced or strict tools."""
        tools = first.tools if isinstance(first := self.prompts[0], Conversation) else None
        return self.constraint is not None or (tools is not None and tools.constrained)
