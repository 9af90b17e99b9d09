"""One attempt as the scheduler sees it: its tokens, and how far their KV has got."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from ...protocol.blocks import BlockHash
from ...protocol.generation import Delta, FinishReason, Generate, PromptReport, TokenLogprobs
from ...protocol.model import ModelCard
from ...protocol.prompt import block_hashes
from ..kv_cache.block_pool import BlockId
from .drafting import DraftToken, NgramProposer
from .grammar import Constraint
from .step import Chunk, ReqIndex


@dataclass(slots=True, eq=False)
class Sequence:
    """The scheduler may run ahead of the runner's results, so the counts include steps that are still in flight.

    tokens:  | sealed blocks |   |     left      | awaited |
                                 ^ planned                 ^ length
    """

    request: Generate
    card: ModelCard
    constraint: Constraint | None = None
    block_size: int = field(init=False)
    tokens: list[int] = field(init=False)  # the prompt, then whatever is generated
    hashes: list[BlockHash] = field(init=False)  # of the whole blocks in `tokens`
    blocks: list[BlockId] = field(default_factory=list)
    planned: int = 0  # tokens whose KV is computed or in flight; while waiting, those that were cached at last look
    sealed: int = 0  # blocks offered for reuse
    awaited: int = 0  # steps in flight that draw for it
    drafts: list[int] = field(default_factory=list)  # guesses in flight, which no count here includes
    fetch_from: str | None = None  # until the fetch is over, nothing is computed
    cached_tokens: int | None = None  # set when computing first begins
    scores: list[TokenLogprobs] | None = None  # the prompt's logprobs so far, while they are wanted
    _allowed: bytes | None = None  # the grammar's mask for the next draw
    _drafter: NgramProposer | None = None

    def __post_init__(self) -> None:
        self.tokens = self.request.prompt.tokens + self.request.generated
        self.block_size = self.card.block_size
        self.hashes = block_hashes(self.request.prompt, self.card, self.request.generated)
        self.fetch_from = self.request.fetch_from
        if self.request.prompt_logprobs is not None and not self.request.generated:
            self.scores = []
        if self.constraint:
            self._allowed = self.constraint.allowed()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt.tokens)

    @property
    def left(self) -> int:
        """How many tokens need their KV before the next draw. None do once the last allowed draw is in flight."""
        if self.awaited and self.generated + self.awaited >= self.request.stopping.max_tokens:
            return 0
        return len(self.tokens) + self.awaited - self.planned

    @property
    def reusable(self) -> int:
        """How many blocks need not be computed here: not the last token's, nor any whose logits are still wanted."""
        return (len(self.tokens) - 1 if self.scores is None else len(self.scores)) // self.block_size

    def upcoming(self, blocks: int) -> list[BlockHash]:
        """The hashes of the next few reusable blocks after those that are planned."""
        first = self.planned // self.block_size
        return self.hashes[first : min(first + blocks, self.reusable)]

    def plan(self, slot: ReqIndex, count: int) -> Chunk:
        start = self.planned
        self.planned = end = start + count
        if self.cached_tokens is None:
            self.cached_tokens = start
        draws = int(end == len(self.tokens) + self.awaited)
        self.awaited += draws
        targets = None if self.scores is None else self.request.prompt.tokens[start + 1 : end + 1] or None
        tokens, allowed = self.tokens[start:end] or None, self._allowed if draws else None
        return Chunk(slot, start, end, tokens, self._blocks_of(start, end), draws, targets, allowed)

    def guesses(self) -> Iterator[DraftToken]:
        """At what follows `tokens`. There are none under a grammar, whose masks would have to follow them."""
        if self.constraint:
            return iter(())
        self._drafter = self._drafter or NgramProposer(self.tokens)  # only now, since a busy worker never asks
        room = self.request.stopping.max_tokens - self.generated - 1
        return islice(self._drafter.guesses(), max(room, 0))

    def plan_drafts(self, slot: ReqIndex, drafts: list[int]) -> Chunk:
        """Replaces the chunk just planned for the last token. The drafts do not count as planned until they stand."""
        self.drafts = drafts
        start, end = self.planned - 1, self.planned + len(drafts)
        return Chunk(slot, start, end, [self.tokens[start], *drafts], self._blocks_of(start, end), end - start)

    def extend(self, drawn: list[int], logprobs: list[TokenLogprobs] | None) -> Delta:
        """Takes a chunk's draws, up to the first that ends the sequence or differs from its draft."""
        self.awaited -= 1
        drafts, self.drafts = self.drafts, []
        attempt, position = self.request.attempt, self.generated
        report = None if position else PromptReport(self.cached_tokens or 0, self.scores)
        self.scores = None
        if position >= self.request.stopping.max_tokens:  # the request was for its prompt alone
            return Delta(attempt, position, [], None, FinishReason.LENGTH, report)
        if self.constraint and not self.constraint.advance(drawn[0]):
            return Delta(attempt, position, [], None, FinishReason.ERROR, report, fault=self.constraint.fault)
        for token, draft in zip(drawn, [*drafts, None], strict=True):
            if (finish := self._append(token)) or token != draft:
                break
            self.planned += 1  # the draft's KV is this token's
        if self.constraint and not finish:
            self._allowed = self.constraint.allowed()
        count = self.generated - position
        return Delta(attempt, position, drawn[:count], logprobs and logprobs[:count], finish, report)

    def _blocks_of(self, start: int, end: int) -> list[BlockId]:
        return self.blocks[start // self.block_size : (end - 1) // self.block_size + 1]

    def _append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if len(self.tokens) % self.block_size == 0:
            generated = self.tokens[len(self.request.prompt.tokens) :]
            self.hashes += block_hashes(self.request.prompt, self.card, generated, self.hashes)
        stopping = self.request.stopping
        if token in stopping.eos_tokens:
            return FinishReason.END_OF_SEQUENCE
        if token in stopping.stop_tokens:
            return FinishReason.STOP
        return FinishReason.LENGTH if self.generated == stopping.max_tokens else None
