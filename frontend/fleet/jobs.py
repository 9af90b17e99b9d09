"""The dispatcher's records. A job has choices, and a choice is made by one attempt after another."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ...protocol.blocks import BlockHash
from ...protocol.generation import AttemptId, Delta, PoolingRequest, WorkerRequest
from ...protocol.model import ModelCard
from ...protocol.prompt import block_hashes
from ...protocol.routing import WorkerId, WorkerInfo
from ..core.errors import RequestError

Cause: TypeAlias = Literal["crash", "lost_message", "drain", "prefill"]

NO_CRASHES = Fraction(0)


class Admitted(Struct, frozen=True):
    """A worker has taken the job on. No `Progress` comes before this."""


class Progress(Struct, frozen=True):
    """Whichever attempts they come from, a choice's deltas have no gap and no overlap, and only the last finishes.

    Whoever is posted one may cancel the choice there and then.
    """

    choice: int
    delta: Delta


class Resumed(Struct, frozen=True):
    cause: Cause


Update: TypeAlias = Admitted | Progress | Resumed | RequestError


class Job:
    """All the work of one request. Each choice finishes exactly once, unless an error ends them all.

    An order is the message that asks a worker for one choice: a `Generate`, or a `PoolingRequest` for some inputs
    to embed or rerank. `requests` has a list for each prompt, and the choices of one prompt are siblings.

    The orders were planned for `card`. All the output comes from one identity: that of the first worker to give any.
    """

    def __init__(
        self,
        model: str,
        card: ModelCard,
        requests: Sequence[Sequence[WorkerRequest]],
        post: Callable[[Update], None],
        request_id: str = "",
    ) -> None:
        indices = itertools.count()
        self.model = model
        self.card = card
        self.identity: str | None = None  # until it has output
        self.simulated = False  # that output is made up
        self.post = post
        self.request_id = request_id
        self.admitted = False  # until then, only the first choice has an attempt
        self.prompts = [
            [Choice(self, next(indices), prompt, request) for request in siblings]
            for prompt, siblings in enumerate(requests)
        ]
        self.choices = [choice for siblings in self.prompts for choice in siblings]

    def fits(self, card: ModelCard) -> bool:
        """Whether a worker with this card may take any of its choices."""
        if self.identity not in (None, card.identity):
            return False
        return card.identity == self.card.identity or (
            (card.vocab_size, card.dimensions) == (self.card.vocab_size, self.card.dimensions)
            and card.max_model_len >= self._context_tokens
        )

    @cached_property
    def _context_tokens(self) -> int:
        return max(siblings[0].context_tokens for siblings in self.prompts)

    def close(self) -> None:
        """Once the dispatcher has let go. It unties the cycles, so that the memory is free without a collection."""
        self.prompts, self.choices, self.post = [], [], _ignore


def _ignore(_: Update) -> None:
    pass


@dataclass(eq=False, slots=True)
class Choice:
    job: Job
    index: int
    prompt: int  # which of the job's prompts it answers
    request: WorkerRequest  # all but what differs between attempts
    generated: list[int] = field(default_factory=list)
    attempt: "Attempt | None" = None  # the only one whose deltas count
    superseded: "list[Attempt]" = field(default_factory=list)  # earlier ones, on draining workers that lend their KV
    crashes: Fraction = NO_CRASHES  # since its last token

    @property
    def wants_more(self) -> bool:
        return not isinstance(self.request, PoolingRequest) and len(self.generated) < self.request.stopping.max_tokens

    @property
    def context_tokens(self) -> int:
        """The least context that a worker must have for it."""
        if isinstance(self.request, PoolingRequest):
            return max(len(pooling_input.tokens) for pooling_input in self.request.pooling_inputs)
        return len(self.request.prompt.tokens) + self.request.stopping.max_tokens

    @property
    def tokens(self) -> int:
        """How many a worker has to have before it can go on."""
        if isinstance(self.request, PoolingRequest):
            return sum(len(pooling_input.tokens) for pooling_input in self.request.pooling_inputs)
        return len(self.request.prompt.tokens) + len(self.generated)

    def blocks(self, card: ModelCard) -> list[BlockHash]:
        """The blocks of those tokens that a worker with this card may have cached."""
        if isinstance(self.request, PoolingRequest):
            return []
        if self.request.prompt_logprobs is not None and not self.generated:  # every position has to be computed
            return []
        return block_hashes(self.request.prompt, card, self.generated)

    def resume(self, attempt: AttemptId, assignment: "Assignment") -> WorkerRequest:
        """The message with which a worker takes the choice up where it stands."""
        job, identity = self.job, assignment.handle.card.identity
        if isinstance(self.request, PoolingRequest):
            return replace(
                self.request, attempt=attempt, admitted=job.admitted, identity=identity, request_id=job.request_id
            )
        stopping = self.request.stopping
        if assignment.prefill_only:
            limit = min(stopping.max_tokens, len(self.generated) + 1)
            stopping = replace(stopping, max_tokens=limit, min_tokens=min(stopping.min_tokens, limit))
        return replace(
            self.request,
            attempt=attempt,
            stopping=stopping,
            generated=self.generated.copy(),
            fetch_from=assignment.fetch_from,
            admitted=job.admitted,
            identity=identity,
            request_id=job.request_id,
        )


@dataclass(eq=False, slots=True)
class WorkerHandle:
    """A worker as this frontend sees it."""

    info: WorkerInfo
    card: ModelCard
    heard_s: float
    same_tokenizer: bool = True  # as this frontend's; if not, tokens would mean other text to it
    alive: bool = True
    listed: bool = True  # in the router's last `Fleet`
    attempts: "dict[AttemptId, Attempt]" = field(default_factory=dict)

    @property
    def id(self) -> WorkerId:
        return self.info.id

    @property
    def ready(self) -> bool:
        return self.alive and self.same_tokenizer and self.info.state == "ready"

    def choices(self) -> list[Choice]:
        """Those that depend on this worker for their next token."""
        return [attempt.choice for attempt in self.attempts.values() if attempt.choice.attempt is attempt]


class Assignment(Struct, frozen=True):
    """A `Placement` on a worker that this frontend can use."""

    handle: WorkerHandle
    fetch_from: str | None = None  # a `blocks_address`
    prefill_only: bool = False


@dataclass(eq=False, slots=True)
class Attempt:
    id: AttemptId
    choice: Choice
    assignment: Assignment
    answered: bool = False  # its worker has shown that it holds it
