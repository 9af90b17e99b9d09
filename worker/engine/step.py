"""What the scheduler asks of a runner, and what it gets back. All of it is plain data."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from msgspec import Struct

from ...protocol.generation import Generate, TokenLogprobs
from ..kv_cache.block_pool import BlockId

ReqIndex: TypeAlias = int
"""Where a runner keeps a running sequence's block table, sampling state and latest token."""


class Limits(Struct, frozen=True):
    """The most that a scheduler asks of its runner."""

    blocks: int
    model_len: int
    sequences: int
    step_tokens: int
    drafts: int = 0  # guessed tokens in a step of one sequence, and one fewer for each further sequence


class NewRequestData(Struct, frozen=True):
    """A sequence takes over a slot."""

    slot: ReqIndex
    request: Generate  # `generated` is up to date
    blocks: list[BlockId]


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """Consecutive tokens of one sequence, whose KV is to be computed. The last `draws - 1` of them are guesses."""

    slot: ReqIndex
    start: int
    end: int
    tokens: list[int] | None  # None for the token that the slot drew last, which the host has yet to see
    blocks: list[BlockId]  # those that `start` to `end` fall in
    draws: int  # after how many of its last tokens the next one is to be drawn
    targets: list[int] | None = None  # the prompt tokens that follow each of these, if their logprobs are wanted
    allowed: bytes | None = None  # a bit for each token that may be drawn, lowest first, if not all may

    @property
    def decodes(self) -> bool:
        """Whether it is one token, with any guesses at what follows."""
        return self.end - self.start <= (self.draws or 1)


class SchedulerOutput(Struct, frozen=True, tag=True):
    joins: list[NewRequestData]
    chunks: list[Chunk]
    vacated: list[ReqIndex] = []  # since the last step; some may have been taken over again


class ModelRunnerOutput(Struct, frozen=True):
    tokens: dict[ReqIndex, list[int]]  # every draw, even those that follow a wrong guess
    logprobs: dict[ReqIndex, list[TokenLogprobs]] = {}  # of those tokens, where the request asks for them
    scores: dict[ReqIndex, list[TokenLogprobs]] = {}  # of the chunks' targets


class RunnerLost(Exception):
    """A step has failed in a way that no later step can be trusted after."""


class Runner(Protocol):
    """Does the arithmetic. Work takes effect in the order of the calls, even if it ends after they return."""

    @property
    def lookahead(self) -> int:
        """How many steps are worth launching before the outcome of an earlier one is known."""

    def launch(self, step: SchedulerOutput) -> Callable[[], ModelRunnerOutput]:
        """Starts a step. The result waits for its outcome."""

    def read_blocks(self, blocks: list[BlockId]) -> Callable[[], memoryview]:
        """Starts copying KV out, in a layout that any worker of the same identity can write. Any thread may wait."""

    def write_blocks(self, blocks: list[BlockId], contents: memoryview) -> None: ...
