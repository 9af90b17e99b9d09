"""Runs each choice to its end, on however many workers that takes.

A crash, a lost message, a drain, the end of a remote prefill, the end of a worker's context and a client that reads
too slowly are all handled in one way: the choice is placed again, with the tokens that it has so far, on a worker with
the same model identity.
"""

import logging
import random
from collections.abc import Mapping
from fractions import Fraction
from itertools import chain

from msgspec.structs import replace

from ...protocol.generation import (
    Accepted,
    AttemptId,
    Cancel,
    Delta,
    Deltas,
    FinishReason,
    FromWorker,
    Ping,
    Pong,
    Refused,
    WrongModel,
)
from ...protocol.routing import HEARTBEAT_S, SILENCE_S, Fleet, Placement, RouterToFrontend, Subscribe, WorkerId
from ..core.errors import (
    InvalidRequest,
    ModelReplaced,
    Overloaded,
    RequestError,
    TokenizerMismatch,
    Unavailable,
    WorkerFailed,
)
from .full_queues import FullQueues
from .jobs import NO_CRASHES, Admitted, Assignment, Attempt, Cause, Choice, Job, Progress, Resumed, WorkerHandle
from .membership import Membership
from .network import Network
from .placer import WORKER_TIMEOUT_S, Placer

log = logging.getLogger(__name__)

MAX_CRASHES = 2
"""A request fails after this many crashes with no token between them, so that it cannot kill the whole fleet."""

UNANSWERED_PER_CRASH = 3
"""This many deaths of workers that never answered count as one crash: most likely they were dead already, as when a
host goes down."""

_LEVELS: dict[Cause, int] = {
    "crash": logging.WARNING,
    "lost_message": logging.WARNING,
    "drain": logging.INFO,
    "prefill": logging.DEBUG,
    "context": logging.DEBUG,
    "slow_reader": logging.DEBUG,
}


class Dispatcher:
    """The state machine for all of a frontend's jobs.

    It does no I/O: messages and the time come in through its methods, and messages go out through a `Network`.
    """

    def __init__(self, network: Network, rng: random.Random, tokenizers: Mapping[str, str] | None = None) -> None:
        self.membership = Membership(network, tokenizers or {})
        self._network = network
        self._rng = rng
        self._placer = Placer(network, self.membership, self._new_id, self._launch)
        self._full_queues = FullQueues()
        self._now_s = 0.0
        self._next_heartbeat_s = 0.0

    @property
    def router_answers(self) -> bool:
        return self._placer.router_answers

    def submit(self, job: Job) -> None:
        """Starts a job. Only its first prompt is sent at first, so that a request is refused whole or not at all."""
        if refused := self._full_queues.refusal(job):
            job.post(_refusal(refused))
        else:
            self._placer.place(_first_to_start(job.prompts[0]), self._now_s)

    def pause(self, job: Job) -> list[Choice]:
        """Takes an admitted job's unfinished choices off the fleet, and returns them for `proceed`."""
        paused = [choice for choice in job.choices if choice.attempt or choice in self._placer]
        for choice in paused:
            if choice.attempt:
                _report_move(choice, "slow_reader", choice.attempt.assignment.handle)
        self.cancel(*paused)
        return paused

    def proceed(self, paused: list[Choice]) -> None:
        self._placer.place(paused, self._now_s)

    def cancel(self, *choices: Choice) -> None:
        """Cancels the choices' attempts and their searches for a worker. Harmless if they have ended."""
        for choice in choices:
            self._placer.withdraw(choice)
            self._cancel_attempt(choice)
            self._release_superseded(choice)

    def tick(self, now_s: float) -> None:
        """Advances the clock: marks silent workers dead, fails jobs that found no worker, and sends heartbeats."""
        self._now_s = now_s
        self._full_queues.clear()
        handles = self.membership.handles.values()
        self._mark_dead([handle for handle in handles if now_s - handle.heard_s >= SILENCE_S], "has fallen silent")
        self._retry_placements()
        for job, choice in {choice.job: choice for choice in self._placer.overdue(now_s)}.items():
            self._fail(job, self._why_unplaced(choice))
        if now_s >= self._next_heartbeat_s:
            self._next_heartbeat_s = now_s + HEARTBEAT_S
            self._network.to_router(Subscribe())
            for handle in handles:  # idle and dead workers too, to notice when one freezes or recovers
                self._network.to_worker(handle.id, Ping(list(handle.attempts)))

    def on_router_message(self, message: RouterToFrontend) -> None:
        self._placer.router_answers = True
        match message:
            case Placement():
                self._placer.on_placement(message)
            case Fleet():
                self._mark_dead(self.membership.update(message, self._now_s), "has been replaced")
                self._retry_placements()

    def on_router_closed(self) -> None:
        self._placer.router_answers = False
        self._retry_placements()

    def on_worker_message(self, worker: WorkerId, message: FromWorker) -> None:
        handle = self.membership.handles[worker]
        handle.heard_s = self._now_s
        match message:
            case Deltas():
                for delta in message.deltas:
                    if attempt := _current(handle, delta.attempt):
                        self._advance(attempt, delta)
            case Accepted() if attempt := _current(handle, message.attempt):
                self._admit(attempt)
            case Refused() if attempt := _current(handle, message.attempt):
                if message.retry_after_s is not None:  # a full queue has shed the job, which counts as never served
                    attempt.choice.job.admitted = False
                self._full_queues.record(attempt.choice.job, message)
                self._fail(attempt.choice.job, _refusal(message))
            case WrongModel():
                self._mark_dead([handle], "has been replaced by one with another model")
            case Pong(stuck=True):
                self._mark_dead([handle], "is stuck in a step")
            case Pong():
                handle.alive = True
                self._reconcile(handle, message)
        if self._placer.gathering:
            self._placer.begin_gathered(self._now_s)

    def on_worker_closed(self, worker: WorkerId) -> None:
        if handle := self.membership.handles.get(worker):
            self._mark_dead([handle], "has closed its connection")

    def _launch(self, choices: list[Choice], first_id: AttemptId, assignment: Assignment) -> None:
        """Starts an attempt for each of the choices, which share a prompt, with one message to the assigned worker."""
        first, siblings = choices[0], []
        for choice in choices:
            if choice.attempt is not None:
                # The old attempt runs on until the new one has a token, so that its worker stays to serve its KV.
                choice.superseded.append(choice.attempt)
                _report_move(choice, "drain", choice.attempt.assignment.handle)
            attempt = Attempt(first_id if choice is first else self._new_id(), choice, assignment)
            choice.attempt = assignment.handle.attempts[attempt.id] = attempt
            if choice is not first:
                siblings.append(choice.as_sibling(attempt.id))
            if choice.job.observer:
                choice.job.observer.launched(attempt)
        self._network.to_worker(assignment.handle.id, first.resume(first_id, assignment, siblings))

    def _admit(self, attempt: Attempt) -> None:
        """Notes that a worker holds the attempt. The first time for a job, starts the job's other prompts.

        Any message that shows the worker holds the attempt leads here, since its `Accepted` may have been lost.
        """
        job = attempt.choice.job
        attempt.answered = True
        if not job.admitted:
            job.admitted = True
            job.post(Admitted())
            if len(job.prompts) > 1:
                self._placer.place(chain.from_iterable(map(_first_to_start, job.prompts[1:])), self._now_s)

    def _advance(self, attempt: Attempt, delta: Delta) -> None:
        """Posts a delta of a choice's current attempt to the job, unless it is an error or out of order."""
        choice, handle = attempt.choice, attempt.assignment.handle
        if not attempt.answered:
            self._admit(attempt)
        if delta.fault is not None:
            return self._fail(choice.job, InvalidRequest(delta.fault))
        if delta.finish is FinishReason.ERROR:
            cause = delta.failure or "The worker failed while it was computing this request."
            return self._fail(choice.job, WorkerFailed(cause))
        if delta.position != len(choice.generated):
            return self._resume([choice], "lost_message", handle)
        if choice.job.identity is None:
            self._bind(choice.job, handle)
        if choice.job.observer:
            choice.job.observer.advanced(attempt, delta)
        if delta.prompt is not None and choice.scores_prompt:
            self._placer.gather(choice.job.prompts[choice.prompt][1:], self._now_s, handle.id)
        choice.generated.fromlist(delta.tokens)
        choice.crashes = NO_CRASHES
        if choice.superseded:
            self._release_superseded(choice)
        if delta.finish is not None:
            del handle.attempts[attempt.id]
            choice.attempt = None
            self._placer.withdraw(choice)
            if delta.finish is FinishReason.LENGTH and choice.wants_more:
                delta = replace(delta, finish=None)
                self._resume([choice], "prefill" if attempt.assignment.prefill_only else "context", handle)
        return choice.job.post(Progress(choice.index, delta))

    def _bind(self, job: Job, handle: WorkerHandle) -> None:
        """Fixes the job's model identity at its first output.

        Choices on workers of another identity have no output yet, and are placed again.
        """
        job.identity, job.simulated = handle.card.identity, handle.info.simulated
        mismatched = [
            choice for choice in job.choices if choice.attempt and not job.fits(choice.attempt.assignment.handle.card)
        ]
        for choice in mismatched:
            self._cancel_attempt(choice)
        self._placer.place(mismatched, self._now_s)

    def _reconcile(self, handle: WorkerHandle, pong: Pong) -> None:
        """Compares a `Pong` with the deltas received.

        If the worker lacks an attempt, or has taken it further than the deltas show, a message was lost and the choice
        is resumed.
        """
        for attempt_id, position in pong.positions.items():
            if attempt := _current(handle, attempt_id):
                if position == len(attempt.choice.generated):
                    self._admit(attempt)
                else:
                    self._resume([attempt.choice], "lost_message", handle)

    def _mark_dead(self, handles: list[WorkerHandle], why: str) -> None:
        """Marks workers dead, and resumes their choices elsewhere.

        All are marked before any choice moves, so that no choice is moved from one of them to the next.
        """
        handles = [handle for handle in handles if handle.alive]
        for handle in handles:
            handle.alive = False
        for handle in handles:
            if handle.choices():
                log.warning("Worker %s %s. Its streams will go on elsewhere.", handle.id, why)
            for choice in handle.choices():
                choice.crashes += Fraction(1, 1 if choice.attempt and choice.attempt.answered else UNANSWERED_PER_CRASH)
            for job in dict.fromkeys(choice.job for choice in handle.choices() if choice.crashes >= MAX_CRASHES):
                self._fail(job, WorkerFailed(f"{MAX_CRASHES} workers in a row died while they held this request."))
            self._resume(handle.choices(), "crash", handle)
            for attempt in list(handle.attempts.values()):
                attempt.choice.superseded.remove(attempt)
                self._drop(attempt)
        self._placer.begin_gathered(self._now_s)
        self.membership.prune()

    def _retry_placements(self) -> None:
        """Retries waiting placements, and looks for new workers for the choices on draining ones.

        A choice stays on its draining worker until it has an assignment elsewhere.
        """
        self._placer.retry(self._now_s)
        for handle in self.membership.handles.values():
            if handle.info.state == "draining":
                staying = [choice for choice in handle.choices() if choice not in self._placer]
                self._placer.place(staying, self._now_s, source=handle.id)

    def _resume(self, choices: list[Choice], cause: Cause, left: WorkerHandle) -> None:
        """Cancels the choices' attempts on the worker that they have `left`, and gathers them to be placed again."""
        for choice in choices:
            self._cancel_attempt(choice)
            _report_move(choice, cause, left)
        self._placer.gather(choices, self._now_s, left.id if cause in ("prefill", "context") else None)

    def _why_unplaced(self, choice: Choice) -> RequestError:
        """The error for a choice that has waited too long for a worker."""
        job = choice.job
        if job.identity is None and self.membership.mismatched(job.model):
            return TokenizerMismatch(job.model)
        if job.adapter and not all(job.runs_adapter(handle.card) for handle in self.membership.alive(job.model)):
            return Unavailable(f"No worker that can run {job.adapter.name} became ready within {WORKER_TIMEOUT_S:g} s.")
        if not all(job.fits(handle.card) for handle in self.membership.alive(job.model)):
            return ModelReplaced(job.model, job.identity or job.card.identity, WORKER_TIMEOUT_S)
        context = f" with a context of {choice.context_tokens} tokens" if self.membership.can_serve(job.model) else ""
        return Unavailable(f"No worker for {job.model}{context} became ready within {WORKER_TIMEOUT_S:g} s.")

    def _fail(self, job: Job, error: RequestError) -> None:
        self.cancel(*job.choices)
        job.post(error)

    def _cancel_attempt(self, choice: Choice) -> None:
        if choice.attempt is not None:
            self._drop(choice.attempt)
            choice.attempt = None

    def _release_superseded(self, choice: Choice) -> None:
        while choice.superseded:
            self._drop(choice.superseded.pop())

    def _drop(self, attempt: Attempt) -> None:
        del attempt.assignment.handle.attempts[attempt.id]
        self._network.to_worker(attempt.assignment.handle.id, Cancel(attempt.id))

    def _new_id(self) -> AttemptId:
        return self._rng.getrandbits(63)


def _first_to_start(siblings: list[Choice]) -> list[Choice]:
    """The choices of a prompt that start at once: all of them, unless they must wait for the prompt's logprobs."""
    return siblings[:1] if siblings[0].scores_prompt else siblings


def _current(handle: WorkerHandle, attempt_id: AttemptId) -> Attempt | None:
    """The worker's attempt with this id, or None if it has been cancelled or superseded."""
    attempt = handle.attempts.get(attempt_id)
    return attempt if attempt is not None and attempt.choice.attempt is attempt else None


def _report_move(choice: Choice, cause: Cause, left: WorkerHandle) -> None:
    """Tells the job and the log that a choice is leaving a worker."""
    if cause != "prefill":  # the worker may have lost the job's rules, or never had them
        choice.job.rules_ids.pop(left.id, None)
    choice.job.post(Resumed(cause))
    if choice.job.observer:
        choice.job.observer.left(choice, cause)
    line, extra = "Choice %d leaves worker %s after %d tokens: %s", {"request_id": choice.job.request_id}
    log.log(_LEVELS[cause], line, choice.index, left.id, len(choice.generated), cause, extra=extra)


def _refusal(refused: Refused) -> RequestError:
    """The error for a worker's refusal: a 429 if a retry may help, and otherwise a 400."""
    if refused.retry_after_s is None:
        return InvalidRequest(refused.reason)
    return Overloaded(refused.reason, refused.retry_after_s)
