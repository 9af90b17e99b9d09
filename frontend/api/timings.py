"""llama.cpp's `timings` object, which this server also adds to responses in OpenAI's dialect."""

from typing import Self

from msgspec import Struct

from ..core.events import Usage


class Timings(Struct):
    """A request's times and rates at the frontend. `prompt_ms` runs to the first token, and includes any queue."""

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
        # The first token comes with the prompt, so the rate of generation counts only the later ones.
        prompt, completion = _rates(computed, usage.prompt_s), _rates(predicted - 1, usage.completion_s)
        return cls(usage.cached_tokens, computed, *prompt, predicted, *completion)


def _rates(tokens: int, duration_s: float) -> tuple[float, float, float]:
    """The duration in ms, the ms per token, and the tokens per second. The rates are 0 if nothing was measured."""
    measured = tokens > 0 and duration_s > 0
    return 1000 * duration_s, 1000 * duration_s / tokens if measured else 0.0, tokens / duration_s if measured else 0.0
