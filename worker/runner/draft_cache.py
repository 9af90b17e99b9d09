"""Keeps track of what a draft model's own KV cache holds. It has no tensors.

That cache is apart from the served model's. Nothing in it is sent, saved or reported, and it is filled only for the
sequences that are being drafted for. So a sequence may arrive in any way, and the scheduler need not know of it.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.blocks import BLOCK_SIZE, BlockHash
from ...protocol.generation import Generate
from ...protocol.model import ModelCard
from ...protocol.prompt import block_hashes
from ..engine.step import Chunk, Limits
from ..kv_cache.allocation import ReqIndex
from ..kv_cache.block_pool import BlockId, BlockPool
from ..kv_cache.manager import NewBlocks
from ..kv_cache.states import StateSlots

_CARD = ModelCard("draft", BLOCK_SIZE, 0, 0)  # only to start the chain of hashes


class Guess(NamedTuple):
    """A token that the draft model has sampled."""

    token: int
    confidence: float  # the probability that the draft model gives it


class Outcome(NamedTuple):
    """Whether a guess was the token that the served model sampled."""

    confidence: float
    was_right: bool


@dataclass(eq=False)
class DraftSequence:
    """A sequence as the draft model knows it."""

    request: Generate
    tokens: list[int]  # by reference: their owner appends each new one
    guesses: list[Guess] = field(default_factory=list)  # not yet compared with the served model's samples
    guessed_from: int = 0  # the position of the first of those
    num_computed_tokens: int = 0  # the tokens in the draft model's cache, guesses included
    blocks: list[BlockId] = field(default_factory=list)
    hashes: list[BlockHash] = field(default_factory=list)
    num_offered_blocks: int = 0
    state_slots: dict[int, BlockId] = field(default_factory=dict)  # by the number of tokens in the state

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt.tokens)

    @property
    def num_unread_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def num_tokens_left(self) -> int:
        """The most tokens that it may yet generate."""
        stopping, last = self.request.stopping, self.tokens[-1]
        has_ended = last in stopping.eos_tokens or last in stopping.stop_tokens
        return 0 if has_ended else stopping.max_tokens - self.num_output_tokens


class DraftCache:
    """Gives a few sequences a request index and blocks in the draft model's cache, and reuses their prefixes.

    A block id stands for that block in every cache group, and a group with a window keeps its blocks as the others do.
    A model with recurrent layers keeps a state after each guess until that is settled, and reuses no prefixes.
    """

    def __init__(self, limits: Limits, enable_caching: bool) -> None:
        self._limits = limits
        self._pool = BlockPool(limits.blocks, enable_caching and not limits.state_slots)
        self._free_indices = list(range(limits.sequences))
        self._free_slots = list(range(limits.state_slots))
        self._new_blocks: list[NewBlocks] = []
        self.req_indices: dict[DraftSequence, ReqIndex] = {}

    def hold_only(self, sequences: Collection[DraftSequence]) -> None:
        """Releases all other sequences, and starts each new one after its longest cached prefix."""
        for sequence in list(self.req_indices):
            self._offer_blocks(sequence)
            if sequence not in sequences:
                self._release(sequence)
        for sequence in sequences:
            if sequence not in self.req_indices:
                self.req_indices[sequence] = self._free_indices.pop()
                reused = self._pool.match(self._hashes(sequence)[: (len(sequence.tokens) - 1) // BLOCK_SIZE])
                self._append_blocks(sequence, self._pool.allocate(0, reused))
                sequence.num_computed_tokens, sequence.num_offered_blocks = len(reused) * BLOCK_SIZE, len(reused)

    def reserve(self, sequence: DraftSequence, num_tokens: int) -> bool:
        """Makes room for so many tokens of a held sequence in all. Returns False if there is none."""
        missing = -(-num_tokens // BLOCK_SIZE) - len(sequence.blocks)
        if num_tokens > self._limits.model_len or not self._pool.can_allocate(missing):
            return False
        self._append_blocks(sequence, self._pool.allocate(missing))
        return True

    def begin_step(self, chunks: dict[DraftSequence, Chunk]) -> tuple[list[NewBlocks], StateSlots | None]:
        """Counts the chunks as computed. Returns what the block tables lack, and the slots of any recurrent states."""
        new_blocks, self._new_blocks = self._new_blocks, []
        states, row = StateSlots([], [], []), -1
        for sequence, chunk in chunks.items():
            sequence.num_computed_tokens, slots = chunk.end, sequence.state_slots
            if self._limits.state_slots:
                states.sources.append(slots.get(chunk.start))
                is_in_place = 0 < chunk.start < len(sequence.tokens)  # no rollback goes behind the sampled tokens
                slots[chunk.end] = slots.pop(chunk.start) if is_in_place else self._free_slots.pop()
                states.rows.append(row := row + chunk.end - chunk.start)
                states.targets.append(slots[chunk.end])
        return new_blocks, states if self._limits.state_slots else None

    def settle(self, sequence: DraftSequence) -> list[Outcome]:
        """Compares a sequence's guesses with its new tokens, and takes back what was computed from wrong ones."""
        if not sequence.guesses or len(sequence.tokens) == sequence.guessed_from:
            return []
        outcomes, first = [], sequence.guessed_from
        for guess, token in zip(sequence.guesses, sequence.tokens[first:], strict=False):
            outcomes.append(Outcome(guess.confidence, guess.token == token))
            if guess.token != token:
                break
        # The last token stays unread even if it was guessed, since its logits are needed.
        sequence.guesses, sequence.num_computed_tokens = [], first + len(outcomes) - 1
        self._free_states(sequence, kept=sequence.num_computed_tokens)
        return outcomes

    def _release(self, sequence: DraftSequence) -> None:
        req_index = self.req_indices.pop(sequence)
        self._pool.free(sequence.blocks)
        self._free_states(sequence, kept=None)
        self._free_indices.append(req_index)
        self._new_blocks = [each for each in self._new_blocks if each.req_index != req_index]
        sequence.blocks, sequence.guesses, sequence.num_computed_tokens = [], [], 0

    def _offer_blocks(self, sequence: DraftSequence) -> None:
        """Offers for reuse the full blocks that hold no guess."""
        end = (sequence.guessed_from if sequence.guesses else sequence.num_computed_tokens) // BLOCK_SIZE
        for place in range(sequence.num_offered_blocks, end):
            self._pool.cache_block(sequence.blocks[place], self._hashes(sequence)[place])
            sequence.num_offered_blocks = place + 1

    def _hashes(self, sequence: DraftSequence) -> list[BlockHash]:
        if len(sequence.hashes) < len(sequence.tokens) // BLOCK_SIZE:
            prompt = sequence.request.prompt
            sequence.hashes += block_hashes(prompt, _CARD, sequence.tokens[len(prompt.tokens) :], sequence.hashes)
        return sequence.hashes

    def _append_blocks(self, sequence: DraftSequence, blocks: list[BlockId]) -> None:
        if blocks:
            in_each_group = [blocks] * len(self._limits.windows)
            self._new_blocks.append(NewBlocks(self.req_indices[sequence], len(sequence.blocks), in_each_group))
            sequence.blocks += blocks

    def _free_states(self, sequence: DraftSequence, kept: int | None) -> None:
        for length in [each for each in sequence.state_slots if each != kept]:
            self._free_slots.append(sequence.state_slots.pop(length))
