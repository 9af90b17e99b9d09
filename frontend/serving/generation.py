"""Runs one generation request on the fleet, and turns the fleet's updates into events.

Each delta is processed as it is posted, so all the deltas of a step are processed together, before any stream is
written. The same work takes longer between writes, when the CPU's caches are cold.
"""

import asyncio
from collections.abc import Callable

from ...protocol.generation import Delta, FinishReason
from ...protocol.model import ModelCard
from ..core.answer_size import check_answer_size
from ..core.errors import ClientLeft, RequestError
from ..core.events import Event, Usage
from ..fleet.dispatcher import Dispatcher
from ..fleet.jobs import Choice, Job, Progress, Resumed, Update
from ..inputs.model import Model
from ..inputs.planning import Plan
from .metrics import RequestMetrics
from .output_processor import OutputProcessor
from .prompt_details import SharedPrompt

MAX_BACKLOG_BYTES = 16 * 2**20
"""When a slow client's unsent events fill about this much memory, its request is paused until they are taken."""

_EVENT_BYTES = 200  # the objects that carry one token, beside its text and its logprobs


class Generation:
    """A running request. Entering this context manager submits it, and leaving cancels its unfinished choices."""

    def __init__(
        self, plan: Plan, model: Model, card: ModelCard, dispatcher: Dispatcher, request_metrics: RequestMetrics
    ) -> None:
        self._dispatcher = dispatcher
        self._request_metrics = request_metrics
        request_id = request_metrics.request_id
        self._job = Job(model.base_name, card, plan.worker_requests, self._post, request_id, model.adapter)
        self._processors: list[OutputProcessor] = []
        for index, siblings in enumerate(plan.worker_requests):
            prompt = SharedPrompt(plan, index, model.tokenizer) if plan.request.has_prompt_details else None
            for each in siblings:
                self._processors.append(OutputProcessor(len(self._processors), each, plan, model, prompt))
        self.unfinished = len(self._processors)  # the number of choices that have not finished
        self.events: list[Event] = []  # produced, and not yet taken
        self.has_small_events = plan.request.logprobs is None and not plan.request.has_prompt_details
        self.on_progress: Callable[[], None] | None = None  # if set, new events call this and wake no task
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._failure: Exception | None = None
        self._bytes_per_token = plan.request.bytes_per_token
        self._prompt_bytes = plan.prompt_bytes
        self._tokens = 0  # that workers have sent, for all choices
        self._backlog_tokens = MAX_BACKLOG_BYTES // (_EVENT_BYTES + self._bytes_per_token)
        self._pause_at = self._backlog_tokens  # the request is paused when `_tokens` passes this
        self._paused: list[Choice] = []

    def __enter__(self) -> "Generation":
        self._dispatcher.submit(self._job)
        self._request_metrics.set_open(self.unfinished)
        return self

    def __exit__(self, *_: object) -> None:
        self._dispatcher.cancel(*self._job.choices)
        self._request_metrics.set_open(0)
        if self._job.admitted:
            reason = FinishReason.CANCELLED if isinstance(self._failure, ClientLeft) else FinishReason.ERROR
            self._request_metrics.ended(self._usage(), [processor.finish or reason for processor in self._processors])
        self._job.close()
        self._failure = None  # its traceback holds this object, and so the whole request

    @property
    def fingerprint(self) -> str:
        """The `system_fingerprint` of the model that answers. It is known from the first event, and never changes."""
        job, name = self._job, server_name(self._job.simulated)
        name = name if job.simulated else f"{name}-{job.identity}"
        return f"{name}-{job.adapter.id}" if job.adapter else name

    def answer_whole(self) -> None:
        """Notes, before the request starts, that it is not streamed. A full queue may then shed it with a 429."""
        self._job.answers_whole = True

    def abandon(self) -> None:
        """Fails the request because its client has disconnected."""
        self._post(ClientLeft("The client closed the connection."))

    def fail(self, failure: Exception) -> None:
        """Makes `next_update` raise `failure`, unless the request has failed already."""
        self._failure = self._failure or failure
        self.wake()

    async def wait_until_admitted(self) -> None:
        """Waits until a worker has accepted the request, or raises the reason why no worker will."""
        while not self._job.admitted:
            await self.next_update()

    def next_update(self) -> asyncio.Future[None]:
        """A future that the next update completes, to await while `events` is empty. Raises if the request failed."""
        if self._failure is not None:
            raise self._failure
        self._waiter = self._loop.create_future()
        return self._waiter

    def take(self) -> list[Event]:
        """Removes and returns the waiting events. Once every choice has finished, the last event is the `Usage`."""
        events, self.events = self.events, []
        self._pause_at = self._tokens + self._backlog_tokens
        if self._paused and self._failure is None:
            paused, self._paused = self._paused, []
            self._dispatcher.proceed(paused)
        return events

    def check_size(self) -> None:
        """Raises if the answer so far is too large to be held until its end."""
        advice = "Set `stream` to true, or ask for fewer choices, tokens or alternatives."
        check_answer_size(self._prompt_bytes + self._tokens * self._bytes_per_token, advice, "stream")

    def wake(self) -> None:
        """Completes the future of `next_update`."""
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _post(self, update: Update) -> None:
        """Receives an update from the dispatcher, and wakes the task that writes the response."""
        if self._failure is not None:
            return
        if isinstance(update, Progress):
            try:
                self._process(update.choice, update.delta)
            except Exception as bug:  # fail only this request, and not the others whose deltas are in the same step
                self._failure = bug
            else:
                if self.on_progress is not None and self.unfinished and self.events:
                    self.on_progress()
                    return
        elif isinstance(update, Resumed):
            self._request_metrics.resumed(update.cause)
        elif isinstance(update, RequestError):
            self._failure = update
        self.wake()

    def _process(self, choice: int, delta: Delta) -> None:
        processor = self._processors[choice]
        counted = processor.completion_tokens
        self.events += processor.take(delta, self._request_metrics.progressed(choice, delta))
        self._request_metrics.generated(processor.completion_tokens - counted)
        if processor.finish is not None:
            self._dispatcher.cancel(self._job.choices[choice])  # its worker may be running past a stop string
            self.unfinished -= 1
            self._request_metrics.set_open(self.unfinished)
            if not self.unfinished:
                self.events.append(self._usage())
        self._tokens += len(delta.tokens)
        if delta.prompt is not None and delta.prompt.logprobs:
            self._pause_at -= len(delta.prompt.logprobs)
        if self._tokens > self._pause_at and self.events and not self._paused:
            self._paused = self._dispatcher.pause(self._job)

    def _usage(self) -> Usage:
        """The whole request's usage. A prompt counts once, however many choices share it."""
        choices = [processor.usage for processor in self._processors]
        if len(choices) == 1:
            return choices[0]
        firsts = [choices[siblings[0].index] for siblings in self._job.prompts]
        prompt_s = min(each.prompt_s for each in choices)
        return Usage(
            prompt_tokens=sum(each.prompt_tokens for each in firsts),
            cached_tokens=sum(each.cached_tokens for each in firsts),
            completion_tokens=sum(each.completion_tokens for each in choices),
            reasoning_tokens=sum(each.reasoning_tokens for each in choices),
            prompt_s=prompt_s,
            completion_s=max(each.prompt_s + each.completion_s for each in choices) - prompt_s,
        )


def server_name(simulated: bool) -> str:
    """The name that the server gives itself, which shows whether its engine is simulated."""
    return "tokenyard-simulated" if simulated else "tokenyard"
