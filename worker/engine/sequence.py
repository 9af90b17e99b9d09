"""One request as the scheduler sees it: its tokens, and how many of them have their KV."""

import math

from ...protocol.blocks import BlockHash
from ...protocol.generation import NO_TOKEN, Delta, FinishReason, Generate, PromptReport, TokenLogprobs
from ...protocol.model import ModelCard
from ...protocol.prompt import block_hashes
from .failure import fail_not_finite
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
        self.num_offered_blocks = 0  # that the cache is known to have been offered since it was last admitted
        self.next_release_tokens = 0  # once it has computed this many, its windows have moved on by a block
        self.turn_end_tokens = 0  # at this length it has had its turn, if another tenant is waiting for its slot
        self.fetch_from = request.fetch_from  # the peer to ask, at its first admission only
        self.is_loading = False  # it waits for blocks from a tier or a peer, and computes nothing meanwhile
        self.images_end = images[-1].stop if (images := request.prompt.images) else 0
        self.awaits_image = False  # its last chunk stopped short, at an image that is not encoded yet
        self.next_load_blocks: int | None = None  # after a load that fell short, how long a prefix to load instead
        wants_logprobs = request.prompt_logprobs is not None and not request.generated
        self.prompt_logprobs: list[TokenLogprobs] | None = [] if wants_logprobs else None  # so far, until reported
        self.has_ended = False
        self._grammar = grammar
        self.grammar_bitmask = grammar.bitmask() if grammar else None  # for the next sample
        self._card = card
        self._num_prompt_tokens = len(request.prompt.tokens)
        self.max_length = self._num_prompt_tokens + request.stopping.max_tokens  # with the prompt
        self._next_hashed_length = (len(self.block_hashes) + 1) * card.block_size  # at which another block is full
        self._endings = dict.fromkeys(request.stopping.stop_tokens, FinishReason.STOP)
        self._endings |= dict.fromkeys(request.stopping.eos_tokens, FinishReason.END_OF_SEQUENCE)

    @property
    def grammar(self) -> GrammarMatcher | None:
        """What gives the masks of the next samples. None while they need none, as early in a thinking budget."""
        return None if self._grammar is None or self._grammar.dormant else self._grammar

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self._num_prompt_tokens

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[self._num_prompt_tokens :]

    @property
    def num_new_tokens(self) -> int:
        """How many tokens need their KV before the next sample: 0 once the last sample allowed is in flight."""
        num_tokens = len(self.tokens) + self.num_output_placeholders
        if num_tokens >= self.max_length and self.num_output_placeholders:
            return 0
        return num_tokens - self.num_computed_tokens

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
        """Appends a step's accepted tokens, up to the first that ends the sequence, and returns their delta.

        There must be room for them within `max_tokens`.
        """
        self.num_output_placeholders -= 1
        attempt, tokens, report = self.request.attempt, self.tokens, None
        position = len(tokens) - self._num_prompt_tokens
        if accepted[0] == NO_TOKEN:
            return fail_not_finite(self.request, position)
        if not position:
            if any(math.isnan(each.logprob) for each in self.prompt_logprobs or ()):
                return fail_not_finite(self.request)
            report, self.prompt_logprobs = PromptReport(self.num_cached_tokens or 0, self.prompt_logprobs), None
            if not self.request.stopping.max_tokens:  # the request was for its prompt alone
                return Delta(attempt, position, [], None, FinishReason.LENGTH, report)
        if self._grammar and not self._grammar.accept_tokens(accepted):
            return Delta(attempt, position, [], None, FinishReason.ERROR, report, fault=self._grammar.error)
        if len(accepted) > 1:
            count = next((place for place, token in enumerate(accepted, 1) if token in self._endings), len(accepted))
            accepted = accepted[:count]
            self.num_computed_tokens += count - 1  # all but the last were draft tokens, whose KV the step has computed
        tokens += accepted
        if (length := len(tokens)) >= self._next_hashed_length:
            self.block_hashes += block_hashes(self.request.prompt, self._card, self.output_tokens, self.block_hashes)
            self._next_hashed_length = (len(self.block_hashes) + 1) * self._card.block_size
        finish = None
        if accepted[-1] in self._endings or length >= self.max_length:
            finish = self._endings.get(accepted[-1], FinishReason.LENGTH)
        return Delta(attempt, position, accepted, logprobs and logprobs[: len(accepted)], finish, report)
