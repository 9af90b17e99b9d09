"""One request as the scheduler sees it: its tokens, and how many of them have their KV."""

from ...protocol.blocks import BlockHash
from ...protocol.generation import Delta, FinishReason, Generate, PromptReport, TokenLogprobs
from ...protocol.model import ModelCard
from ...protocol.prompt import block_hashes
from .grammar import GrammarMatcher


class Sequence:
    """One request's tokens and progress. The counts include steps in flight, since the scheduler may run ahead.

    | num_computed_tokens |        num_new_tokens         |
    |              tokens               | placeholders    |
    """

    def __init__(self, request: Generate, card: ModelCard, grammar: GrammarMatcher | None = None) -> None:
        self.request = request
        self.tokens = request.prompt.tokens + request.generated
        self.block_hashes = block_hashes(request.prompt, card, request.generated)  # of the full blocks of `tokens`
        self.num_computed_tokens = 0  # whose KV is written or planned; while waiting, the cache's hit at the last look
        self.num_output_placeholders = 0  # tokens that steps in flight will sample for it
        self.num_cached_tokens: int | None = None  # what it did not have to compute; set at its first step
        self.fetch_from = request.fetch_from  # until that fetch is over, nothing is computed
        wants_logprobs = request.prompt_logprobs is not None and not request.generated
        self.prompt_logprobs: list[TokenLogprobs] | None = [] if wants_logprobs else None  # so far, until reported
        self._grammar = grammar
        self.grammar_bitmask = grammar.bitmask() if grammar else None  # for the next sample
        self._card = card

    @property
    def grammar(self) -> GrammarMatcher | None:
        """What gives the masks of the next samples. None while they need none, as early in a thinking budget."""
        return None if self._grammar is None or self._grammar.dormant else self._grammar

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt.tokens)

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[len(self.request.prompt.tokens) :]

    @property
    def num_new_tokens(self) -> int:
        """How many tokens need their KV before the next sample: 0 once the last sample allowed is in flight."""
        placeholders = self.num_output_placeholders
        if placeholders and self.num_output_tokens + placeholders >= self.request.stopping.max_tokens:
            return 0
        return len(self.tokens) + placeholders - self.num_computed_tokens

    @property
    def num_computed_blocks(self) -> int:
        return self.num_computed_tokens // self._card.block_size

    @property
    def num_reusable_blocks(self) -> int:
        """How many leading blocks may come from a cache. A token whose logits are wanted has to be computed here."""
        reusable_tokens = len(self.tokens) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)
        return reusable_tokens // self._card.block_size

    def missing_hashes(self, limit: int | None = None) -> list[BlockHash]:
        """The hashes of the reusable blocks that follow the computed ones, or of the first `limit` of those."""
        first, end = self.num_computed_blocks, self.num_reusable_blocks
        return self.block_hashes[first : end if limit is None else min(first + limit, end)]

    def skip_to_block(self, num_blocks: int) -> None:
        """Counts the leading blocks as computed, because they are cached or have been fetched."""
        self.num_computed_tokens = num_blocks * self._card.block_size

    def append_output(self, accepted: list[int], logprobs: list[TokenLogprobs] | None) -> Delta:
        """Appends a step's accepted tokens, up to the first that ends the sequence, and returns their delta."""
        self.num_output_placeholders -= 1
        attempt, position = self.request.attempt, self.num_output_tokens
        report = None if position else PromptReport(self.num_cached_tokens or 0, self.prompt_logprobs)
        self.prompt_logprobs = None
        if position >= self.request.stopping.max_tokens:  # the request was for its prompt alone
            return Delta(attempt, position, [], None, FinishReason.LENGTH, report)
        if self._grammar and not all(map(self._grammar.accept_token, accepted)):
            return Delta(attempt, position, [], None, FinishReason.ERROR, report, fault=self._grammar.error)
        for token in accepted:
            if finish := self._append(token):
                break
        count = self.num_output_tokens - position
        self.num_computed_tokens += count - 1  # all but the last were draft tokens, whose KV the step has computed
        return Delta(attempt, position, accepted[:count], logprobs and logprobs[:count], finish, report)

    def _append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if len(self.tokens) % self._card.block_size == 0:
            self.block_hashes += block_hashes(self.request.prompt, self._card, self.output_tokens, self.block_hashes)
        stopping = self.request.stopping
        if token in stopping.eos_tokens:
            return FinishReason.END_OF_SEQUENCE
        if token in stopping.stop_tokens:
            return FinishReason.STOP
        return FinishReason.LENGTH if self.num_output_tokens == stopping.max_tokens else None
