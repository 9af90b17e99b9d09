"""The contract between the scheduler and a runner: what a step is to compute, and what comes back. All plain data."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from msgspec import Struct

from ...protocol.blocks import ONE_FULL_GROUP, Windows
from ...protocol.generation import NO_TOKEN, Generate, TokenLogprobs
from ..kv_cache.allocation import BlockIds, ReqIndex
from ..kv_cache.manager import NewBlocks
from ..kv_cache.states import StateSlots


class Limits(Struct, frozen=True):
    """The sizes that a runner was built for, which the scheduler keeps within."""

    blocks: int  # in each cache group that has no window; in a model with only window groups, in each of those
    model_len: int
    sequences: int
    step_tokens: int
    drafts: int = 0  # a step of n sequences has at most `drafts + 1 - n` draft tokens in all
    windows: Windows = ONE_FULL_GROUP
    window_blocks: int | None = None  # in each group that has a window; by default as many as `blocks`
    wire_bytes: tuple[int, ...] = ()  # of a block of each group, as it travels; needed only if there are several
    state_slots: int = 0  # if the model has recurrent layers, whose group then comes last in `wire_bytes` and in copies
    paced: bool = False  # a step that streams wait for is kept short, by the worker's measured speed

    @property
    def group_blocks(self) -> list[int]:
        return [self.blocks if window is None else self.window_blocks or self.blocks for window in self.windows]


class NewRequestData(Struct, frozen=True):
    """A request that joins the batch, for the first time or after a preemption."""

    req_index: ReqIndex
    request: Generate  # `generated` is up to date
    adapter_slot: int | None = None


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """Consecutive tokens of one sequence, whose KV a step computes. The last `num_samples - 1` are draft tokens."""

    req_index: ReqIndex
    start: int
    end: int
    tokens: list[int] | None  # None stands for the request's last sampled token, which the host has yet to see
    num_samples: int  # a next token is sampled after each of this many of its last tokens
    prompt_logprob_ids: list[int] | None = None  # the prompt token after each of these, if their logprobs are wanted

    @property
    def is_decode(self) -> bool:
        """Whether it is one token, followed by nothing but draft tokens."""
        return self.end - self.start <= (self.num_samples or 1)

    def split_bitmasks(self, joined: bytes | None) -> list[bytes | None]:
        """The mask of each of its samples, from its entry in `Bitmasks`."""
        size = len(joined or b"") // max(self.num_samples, 1)
        return [joined and joined[place * size : (place + 1) * size] for place in range(self.num_samples)]

    def accepted(self, sampled: list[int]) -> list[int]:
        """Of the chunk's samples, those that count: up to and including the first that differs from its draft token.

        `NO_TOKEN` counts only as the first, so that the tokens before it are delivered before the sequence fails.
        """
        count = 1
        while self.tokens and count < len(sampled) and sampled[count - 1] == self.tokens[count]:
            count += 1
        return sampled[: count - 1 if count > 1 and sampled[count - 1] == NO_TOKEN else count]


class SchedulerOutput(Struct, frozen=True, tag=True):
    """One step's work."""

    new_requests: list[NewRequestData]
    chunks: list[Chunk]
    new_blocks: list[NewBlocks] = []  # what the block tables have gained since the last step
    freed: list[ReqIndex] = []  # since the last step; a new request may already have taken one of them
    states: StateSlots | None = None  # if the model has recurrent layers


Bitmasks: TypeAlias = dict[ReqIndex, bytes]
"""For each request whose next token is restricted, a bit for each token that may be sampled, lowest first.

A chunk with draft tokens has a mask for each of its samples, end to end.
"""

FIXED_ROWS = 4.0
"""Where it is not measured, reading the weights is taken to cost a step as much as computing this many rows."""


class DraftToken(NamedTuple):
    token: int
    accept_prob: float  # the probability that it is accepted, and so are all the draft tokens before it


class ModelRunnerOutput(Struct, frozen=True):
    """One step's results, by request."""

    tokens: dict[ReqIndex, list[int]]  # every sample, even those that follow a rejected draft token
    logprobs: dict[ReqIndex, list[TokenLogprobs]] = {}  # of those tokens, where the request asks for them
    prompt_logprobs: dict[ReqIndex, list[TokenLogprobs]] = {}  # of the chunks' `prompt_logprob_ids`
    drafts: dict[ReqIndex, list[DraftToken]] = {}  # proposed to follow the accepted tokens
    fixed_rows: float = FIXED_ROWS  # a step's fixed cost, as a number of rows that cost as much
    runs_drafter_next: bool = False  # the draft model wants the device after the next step, so none may be queued


class RunnerLost(Exception):
    """A step has failed in such a way that no later step can be trusted."""


class Runner(Protocol):
    """Computes steps and copies KV.

    Steps take effect in the order of the calls, even if they end after those return. Copies run on other threads, in no
    order with the steps, so their callers keep them to blocks that no step in flight writes.
    """

    @property
    def lookahead(self) -> int:
        """How many steps are worth launching before the output of an earlier one is known."""

    def forward(self, step: SchedulerOutput) -> None:
        """Starts a step's forward pass. `sample` is the next call."""

    def sample(self, bitmasks: Bitmasks) -> Callable[[], ModelRunnerOutput]:
        """Starts the rest of that step, and returns a function that waits until all of the step has ended.

        It is a call of its own so that the host can work out the masks while the forward pass runs.
        """

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        """Copies KV into `out`, by group and then by block, in a layout that any worker of this `kv_key` can write."""

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        """Stores what any worker's `read_blocks` gave. Every step launched after it returns sees that."""
