"""One request while it runs: the fleet's updates go in, and events come out."""

import asyncio
import itertools
from collections.abc import AsyncIterator

from ..protocol.generation import Delta, FinishReason
from .errors import ClientLeft, RequestError
from .events import Event, Usage
from .fleet.dispatcher import Dispatcher
from .fleet.jobs import Job, Progress, Resumed, Update
from .metrics import Meter
from .model import Model
from .request import Plan
from .transcriber import Transcriber


class Generation:
    """A context manager: entering it submits the work, and leaving it cancels whatever has not finished."""

    def __init__(self, plan: Plan, model: Model, dispatcher: Dispatcher, meter: Meter) -> None:
        self._dispatcher = dispatcher
        self._meter = meter
        self._job = Job(model.name, plan.orders, self._post, meter.request_id)
        orders = itertools.chain.from_iterable(plan.orders)
        self._transcribers = [Transcriber(index, order, plan, model) for index, order in enumerate(orders)]
        self._unfinished = len(self._transcribers)
        self._updates: list[Update] = []
        self._posted = asyncio.Event()
        self._failure: RequestError | None = None

    def __enter__(self) -> "Generation":
        self._dispatcher.submit(self._job)
        return self

    def __exit__(self, *_: object) -> None:
        self._dispatcher.cancel(*self._job.choices)
        if self._job.admitted:
            reason = FinishReason.CANCELLED if isinstance(self._failure, ClientLeft) else FinishReason.ERROR
            self._meter.ended(self._usage(), [transcriber.finish or reason for transcriber in self._transcribers])

    def abandon(self) -> None:
        """The client has gone."""
        self._post(ClientLeft("The client closed the connection."))

    async def admission(self) -> None:
        """Waits until a worker has taken the request on, or raises the reason why none will."""
        while not self._job.admitted:
            if self._failure is not None:
                raise self._failure
            self._posted.clear()
            await self._posted.wait()

    async def batches(self) -> AsyncIterator[list[Event]]:
        """All the events that are waiting, each time that there are some."""
        while self._unfinished:
            if self._failure is not None and not self._updates:
                raise self._failure
            await self._posted.wait()
            self._posted.clear()
            updates, self._updates = self._updates, []
            events: list[Event] = []
            for update in updates:
                match update:
                    case Progress():
                        events += self._transcribe(update.choice, update.delta)
                    case Resumed():
                        self._meter.resumed(update.cause)
            if not self._unfinished:
                events.append(self._usage())
            if events:
                yield events

    def _post(self, update: Update) -> None:
        if isinstance(update, RequestError):
            self._failure = self._failure or update
        self._updates.append(update)
        self._posted.set()

    def _transcribe(self, choice: int, delta: Delta) -> list[Event]:
        transcriber = self._transcribers[choice]
        if transcriber.finish is not None:  # the worker has overrun a stop string
            return []
        counted = transcriber.completion_tokens
        events = transcriber.take(delta, self._meter.progressed(choice, delta))
        self._meter.generated(transcriber.completion_tokens - counted)
        if transcriber.finish is not None:
            self._dispatcher.cancel(self._job.choices[choice])
            self._unfinished -= 1
        return events

    def _usage(self) -> Usage:
        choices = [transcriber.usage for transcriber in self._transcribers]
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
