"""The fields with which clients of chat completions turn reasoning on or off, cap it or hide it.

OpenAI has only `reasoning_effort`. Other providers of the same API each have a spelling of their own.
"""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

Budget: TypeAlias = Annotated[int, Meta(ge=-1, description="The most tokens of reasoning. -1 is no limit.")]


class ThinkingOptions(Struct, frozen=True):
    """`thinking`, in Anthropic's shape."""

    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = None
    budget_tokens: Budget | None = None


class ReasoningOptions(Struct, frozen=True):
    """`reasoning`, in the shape of OpenRouter and of the Responses API."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None


def thinking_switch(
    enable_thinking: bool | None, thinking: ThinkingOptions | bool, reasoning: ReasoningOptions
) -> bool | None:
    """Whether the request turns reasoning on or off, or None if it leaves that alone. If fields disagree, it is off."""
    by_type = thinking if isinstance(thinking, bool) else thinking.type and thinking.type != "disabled"
    given = [switch for switch in (enable_thinking, by_type, reasoning.enabled) if switch is not None]
    return all(given) if given else None


def least_budget(*budgets: int | None) -> int | None:
    return min((budget for budget in budgets if budget is not None and budget >= 0), default=None)
