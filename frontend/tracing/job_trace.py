"""Turns what a frontend sees of a job into the spans of the router and of each worker.

The frontend writes them all, on its own clock, so that a worker which is killed still has its span. `prepare` covers
reading the body, the chat template and tokenizing, `route` the search for a worker, and `attempt` one choice's time on
one worker.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from opentelemetry.trace import Span, StatusCode, set_span_in_context

from ...protocol.generation import Delta
from ..fleet.jobs import Assignment, Attempt, Cause, Choice
from .export import Tracers

MAX_CHOICES = 16
"""Only a request's first choices have spans, so that one with thousands cannot fill the exporter's queue."""


@dataclass(slots=True)
class _OpenAttempt:
    span: Span
    launched_ns: int
    first_output_ns: int | None = None
    output_tokens: int = 0


class JobTrace:
    """A `JobObserver` whose spans are the children of one request's span."""

    def __init__(self, tracers: Tracers, request_span: Span) -> None:
        self._tracers = tracers
        self._request_span = request_span
        self._parent = set_span_in_context(request_span)
        self._arrived_ns = time.time_ns()
        self.has_job = False
        self._searching_since_ns: dict[Choice, int] = {}
        self._attempts: dict[Choice, _OpenAttempt] = {}

    def searching(self, choices: Sequence[Choice]) -> None:
        if not self.has_job:
            self.has_job = True
            self._tracers.frontend.start_span("prepare", self._parent, start_time=self._arrived_ns).end()
            self._request_span.set_attribute("gen_ai.request.model", choices[0].job.model)
        self._searching_since_ns |= {choice: time.time_ns() for choice in choices if choice.index < MAX_CHOICES}

    def assigned(self, choices: Sequence[Choice], assignment: Assignment, by_router: bool) -> None:
        if since_ns := self._searching_since_ns.get(choices[0]):
            span = (self._tracers.router if by_router else self._tracers.frontend).start_span(
                "route", self._parent, start_time=since_ns
            )
            span.set_attribute("tokenyard.worker", assignment.handle.id)
            span.set_attribute("tokenyard.prefill_only", assignment.prefill_only)
            span.set_attribute("tokenyard.fetches_kv", assignment.fetch_from is not None)
            span.end()

    def launched(self, attempt: Attempt) -> None:
        if (choice := attempt.choice).index < MAX_CHOICES:
            span = self._tracers.worker.start_span("attempt", self._parent, start_time=(now_ns := time.time_ns()))
            span.set_attribute("tokenyard.worker", attempt.assignment.handle.id)
            span.set_attribute("tokenyard.choice", choice.index)
            span.set_attribute("gen_ai.usage.input_tokens", choice.tokens)
            self._attempts[choice] = _OpenAttempt(span, now_ns)

    def advanced(self, attempt: Attempt, delta: Delta) -> None:
        if (opened := self._attempts.get(attempt.choice)) is None:
            return
        opened.output_tokens += len(delta.tokens)
        if opened.first_output_ns is None:
            opened.first_output_ns = now_ns = time.time_ns()
            begun_ns = opened.launched_ns
            if delta.prompt:
                begun_ns = min(begun_ns + int(1e9 * delta.prompt.queued_s), now_ns)
                opened.span.set_attribute("gen_ai.usage.cache_read.input_tokens", delta.prompt.cached_tokens)
                self._phase("queue", opened, opened.launched_ns, begun_ns)
            self._phase("prefill", opened, begun_ns, now_ns)
        if delta.finish:
            self._end(attempt.choice, delta.finish.value)

    def left(self, choice: Choice, cause: Cause) -> None:
        self._end(choice, cause, failed=cause in ("crash", "lost_message"))

    def close(self) -> None:
        """Ends the spans that are still open when the response ends, as after a stop string or an error."""
        for choice in list(self._attempts):
            self._end(choice, "cancelled")

    def _end(self, choice: Choice, reason: str, failed: bool = False) -> None:
        if opened := self._attempts.pop(choice, None):
            if opened.first_output_ns and opened.output_tokens > 1:
                self._phase("decode", opened, opened.first_output_ns, time.time_ns())
            opened.span.set_attribute("gen_ai.usage.output_tokens", opened.output_tokens)
            opened.span.set_attribute("tokenyard.ended_by", reason)
            if failed:
                opened.span.set_status(StatusCode.ERROR)
            opened.span.end()

    def _phase(self, name: str, opened: _OpenAttempt, start_ns: int, end_ns: int) -> None:
        self._tracers.worker.start_span(name, set_span_in_context(opened.span), start_time=start_ns).end(end_ns)
