"""The series that a frontend exports, and the meter that each request feeds them through."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from prometheus_client import Metric

from ...protocol.generation import Delta, FinishReason
from ..core.errors import STATUSES, RequestError
from ..core.events import Usage
from ..fleet.jobs import Cause
from .shared_counters import Counter, Histogram, Tallies


class Metrics:
    """Frontends that are given the same `folder` each report the sum of them all."""

    def __init__(self, models: Sequence[str], folder: Path | None = None) -> None:
        reasons = [reason.value for reason in FinishReason]
        self.requests = Counter("requests", "Requests that a worker took on.", model=models)
        self.refusals = Counter("refusals", "Requests answered with an error status.", status=map(str, STATUSES))
        self.prompt_tokens = Counter("prompt_tokens", "Prompt tokens.", model=models)
        self.cached_tokens = Counter("cached_tokens", "Prompt tokens that were not computed again.", model=models)
        self.completion_tokens = Counter("completion_tokens", "Generated tokens.", model=models)
        self.finishes = Counter("finishes", "Choices that have ended.", model=models, reason=reasons)
        self.resumptions = Counter(
            "resumptions", "Choices taken up by a new attempt.", model=models, cause=get_args(Cause)
        )
        self.queue_time = Histogram("queue_time_seconds", "A choice's wait in its worker's queue.", model=models)
        self.first_token = Histogram(
            "time_to_first_token_seconds", "From a request to a choice's first token.", model=models
        )
        self.token_gap = Histogram("token_gap_seconds", "Between deliveries of a choice's tokens.", model=models)
        self.duration = Histogram("request_duration_seconds", "From a request to its end.", model=models)
        self._tallies = Tallies(list(vars(self).values()), folder)

    def refused(self, error: RequestError) -> None:
        self.refusals.add(1, str(int(error.status)))

    def series(self) -> list[Metric]:
        return self._tallies.report()


class RequestMetrics:
    """Measures one request to a model."""

    def __init__(self, metrics: Metrics, model: str, request_id: str, arrived_s: float) -> None:
        self.request_id = request_id
        self._metrics = metrics
        self._model = model
        self._arrived_s = arrived_s
        self._last_token_s: dict[int, float] = {}  # by choice
        self._queued_s = 0.0
        self._usage: Usage | None = None
        self._reasons: Sequence[FinishReason] = ()

    def progressed(self, choice: int, delta: Delta) -> float:
        """Returns the time since the request arrived."""
        now_s = time.monotonic()
        if delta.position:
            self._metrics.token_gap.add(now_s - self._last_token_s[choice], self._model)
        else:
            self._metrics.first_token.add(now_s - self._arrived_s, self._model)
        if delta.prompt is not None:
            self._metrics.queue_time.add(delta.prompt.queued_s, self._model)
            self._queued_s = max(self._queued_s, delta.prompt.queued_s)
        self._last_token_s[choice] = now_s
        return now_s - self._arrived_s

    def generated(self, tokens: int) -> None:
        self._metrics.completion_tokens.add(tokens, self._model)

    def resumed(self, cause: Cause) -> None:
        self._metrics.resumptions.add(1, self._model, cause)

    def ended(self, usage: Usage, reasons: Sequence[FinishReason]) -> None:
        metrics, model = self._metrics, self._model
        self._usage, self._reasons = usage, reasons
        metrics.requests.add(1, model)
        metrics.duration.add(time.monotonic() - self._arrived_s, model)
        metrics.prompt_tokens.add(usage.prompt_tokens, model)
        metrics.cached_tokens.add(usage.cached_tokens, model)
        for reason in reasons:
            metrics.finishes.add(1, model, reason.value)

    def summary(self) -> str:
        """For the log."""
        if (usage := self._usage) is None:
            return f"model={self._model}"
        reasons = ",".join(sorted({reason.value for reason in self._reasons}))
        return (
            f"model={self._model} finish={reasons} prompt_tokens={usage.prompt_tokens} "
            f"cached_tokens={usage.cached_tokens} completion_tokens={usage.completion_tokens} "
            f"queue_ms={1000 * self._queued_s:.1f} first_token_ms={1000 * usage.prompt_s:.1f}"
        )
