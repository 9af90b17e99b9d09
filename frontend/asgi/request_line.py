"""The line that is logged when a request ends. It has none of the client's text, and a key's name but never the key."""

from msgspec import Struct

from ..keys import ANONYMOUS
from ..serving.metrics import RequestMetrics


class RequestLine(Struct, omit_defaults=True, gc=False):
    """A log record's message. The JSON format adds each of its fields to the line.

    `status` is the one that was sent, so a stream that fails after its headers has 200, and a `finish` of `error`.
    """

    method: str
    route: str
    status: int
    key: str
    total_ms: float
    error: str | None = None  # the kind of refusal
    model: str | None = None
    # The rest are set if a worker took the request on.
    finish: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    queue_ms: float | None = None
    first_token_ms: float | None = None

    def add(self, metrics: RequestMetrics) -> None:
        self.model = metrics.model
        if (usage := metrics.usage) is not None:
            self.finish = ",".join(sorted({reason.value for reason in metrics.reasons}))
            self.prompt_tokens = usage.prompt_tokens
            self.cached_tokens = usage.cached_tokens
            self.completion_tokens = usage.completion_tokens
            self.queue_ms = milliseconds(metrics.queued_s)
            self.first_token_ms = milliseconds(usage.prompt_s)

    def __str__(self) -> str:
        text = f"{self.method} {self.route} status={self.status}"
        if self.key != ANONYMOUS:
            text += f" key={self.key}"
        if self.model is not None:
            text += f" model={self.model}"
        if self.finish is not None:
            text += (
                f" finish={self.finish} prompt_tokens={self.prompt_tokens} cached_tokens={self.cached_tokens}"
                f" completion_tokens={self.completion_tokens} queue_ms={self.queue_ms}"
                f" first_token_ms={self.first_token_ms}"
            )
        if self.error is not None:
            text += f" error={self.error}"
        return f"{text} total_ms={self.total_ms}"


def milliseconds(duration_s: float) -> float:
    """The duration in milliseconds, to one decimal place."""
    return round(10_000 * duration_s) / 10
