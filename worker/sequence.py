"""One attempt as the scheduler sees it: its tokens, and how far their KV has got."""

from dataclasses import dataclass, field

from ..protocol.blocks import BlockHash, hash_blocks
from ..protocol.generation import Delta, FinishReason, Generate, PromptReport, TokenLogprobs
from .grammar import Constraint
from .pool import BlockId
from .step import Chunk, Slot


@dataclass(slots=True, eq=False)
class Sequence:
    """The scheduler may run ahead of the runner's results, so the counts include steps that are still in flight.

    tokens:  | sealed blocks |   |     left      | awaited |
                                 ^ planned                 ^ length
    """

    request: Generate
    root: BlockHash
    block_size: int
    constraint: Constraint | None = None
    tokens: list[int] = field(init=False)  # the prompt, then whatever is generated
    hashes: list[BlockHash] = field(init=False)  # of the whole blocks in `tokens`
    blocks: list[BlockId] = field(default_factory=list)
    planned: int = 0  # tokens whose KV is computed or in flight; while waiting, those that were cached at last look
    sealed: int = 0  # blocks offered for reuse
    awaited: int = 0  # draws in flight
    fetch_from: str | None = None  # until the fetch is over, nothing is computed
    cached_tokens: int | None = None  # set when computing first begins
    scores: list[TokenLogprobs] | None = None  # the prompt's logprobs so far, while they are wanted

    def __post_init__(self) -> None:
        self.tokens = self.request.prompt + self.request.generated
        self.hashes = hash_blocks(self.root, self.tokens, self.block_size)
        self.fetch_from = self.request.fetch_from
        if self.request.prompt_logprobs is not None and not self.request.generated:
            self.scores = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def left(self) -> int:
        """How many tokens need their KV before the next draw. None do once the last allowed draw is in flight."""
        if self.awaited and self.generated + self.awaited >= self.request.stopping.max_tokens:
            return 0
        return len(self.tokens) + self.awaited - self.planned

    @property
    def reusable(self) -> list[BlockHash]:
        """The blocks that need not be computed here: not the last token's, nor any whose logits are still wanted."""
        tokens = len(self.tokens) - 1 if self.scores is None else len(self.scores)
        return self.hashes[: tokens // self.block_size]

    def plan(self, slot: Slot, count: int) -> Chunk:
        start = self.planned
        self.planned = end = start + count
        if self.cached_tokens is None:
            self.cached_tokens = start
        draws = end == len(self.tokens) + self.awaited
        self.awaited += draws
        blocks = self.blocks[start // self.block_size : (end - 1) // self.block_size + 1]
        targets = None if self.scores is None else self.request.prompt[start + 1 : end + 1] or None
        allowed = self.constraint.allowed() if self.constraint and draws else None
        return Chunk(slot, start, end, self.tokens[start:end] or None, blocks, draws, targets, allowed)

    def extend(self, token: int, logprobs: TokenLogprobs | None) -> Delta:
        """Takes the result of a draw."""
        self.awaited -= 1
        attempt, position = self.request.attempt, self.generated
        report = None if position else PromptReport(self.cached_tokens or 0, self.scores)
        self.scores = None
        if position >= self.request.stopping.max_tokens:  # the request was for its prompt alone
            return Delta(attempt, position, [], None, FinishReason.LENGTH, report)
        if self.constraint and not self.constraint.advance(token):
            return Delta(attempt, position, [], None, FinishReason.ERROR, report, fault=self.constraint.fault)
        self.tokens.append(token)
        if len(self.tokens) % self.block_size == 0:
            parent = self.hashes[-1] if self.hashes else self.root
            self.hashes += hash_blocks(parent, self.tokens[-self.block_size :], self.block_size)
        finish = self._finish(token, position + 1)
        return Delta(attempt, position, [token], None if logprobs is None else [logprobs], finish, report)

    def _finish(self, token: int, generated: int) -> FinishReason | None:
        stopping = self.request.stopping
        if token in stopping.eos_tokens:
            return FinishReason.END_OF_SEQUENCE
        if token in stopping.stop_tokens:
            return FinishReason.STOP
        return FinishReason.LENGTH if generated == stopping.max_tokens else None
