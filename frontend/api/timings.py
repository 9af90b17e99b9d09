"""llama.cpp's `timings`, which OpenAI's answers carry here too."""

from typing import Self

from msgspec import Struct

from ..core.events import Usage


class Timings(Struct):
    """As the frontend saw them: `prompt_ms` runs to the first token, any queue included."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float

    @classmethod
    def of(cls, usage: Usage) -> Self:
        computed, predicted = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
        # The first token comes with the prompt, so the pace is that of the others.
        prompt, completion = _pace(computed, usage.prompt_s), _pace(predicted - 1, usage.completion_s)
        return cls(usage.cached_tokens, computed, *prompt, predicted, *completion)


def _pace(tokens: int, duration_s: float) -> tuple[float, float, float]:
    measured = tokens > 0 and duration_s > 0
    return 1000 * duration_s, 1000 * duration_s / tokens if measured else 0.0, tokens / duration_s if measured else 0.0
