"""Decides which of the runner's proposed draft tokens are worth a row in the next step.

A draft token is only ever compared with a sample, so a rejected one costs time and nothing else.
"""

from collections.abc import Collection, Mapping
from typing import TypeVar

from ..kv_cache.manager import KVCacheManager
from .restrictions import BUDGET_MARGIN_TOKENS
from .sequence import Sequence
from .step import FIXED_ROWS, Chunk, DraftToken, Limits, ModelRunnerOutput

Key = TypeVar("Key")

_MAX_DRAFTS = BUDGET_MARGIN_TOKENS - 1  # for one sequence, so that no step leaps over the end of a thinking budget


def select_drafts(
    proposals: Mapping[Key, list[DraftToken]], max_rows: int, fixed_rows: float = FIXED_ROWS
) -> dict[Key, list[DraftToken]]:
    """Picks draft tokens, likeliest first, for as long as each should raise the step's tokens per second.

    `proposals` has an entry for every sequence in the step, each of which takes one row already.
    """
    rows = len(proposals)
    candidates = [(key, draft) for key, drafts in proposals.items() for draft in drafts[:_MAX_DRAFTS]]
    candidates.sort(key=lambda each: -each[1].accept_prob)  # stable, so one sequence's stay in order
    selected: dict[Key, list[DraftToken]] = {}
    expected_tokens = float(rows)
    for key, draft in candidates[: max(max_rows - rows, 0)]:
        if draft.accept_prob <= expected_tokens / (fixed_rows + rows):
            break
        selected.setdefault(key, []).append(draft)
        expected_tokens, rows = expected_tokens + draft.accept_prob, rows + 1
    return selected


class DraftPlanner:
    """The scheduler's part in speculation: it keeps the runner's latest proposals, and adds some to the next step."""

    def __init__(
        self, kv_cache: KVCacheManager, running: Collection[Sequence], limits: Limits, vocab_size: int
    ) -> None:
        """`running` is the scheduler's own collection, which this only reads."""
        self._kv_cache, self._running = kv_cache, running
        self._max_rows = min(1 + limits.drafts, limits.step_tokens)  # drafts fill a step up to this many rows
        self._bitmask_bytes = -(-vocab_size // 8)
        self._output = ModelRunnerOutput({})  # the runner's latest
        self._proposals: dict[Sequence, list[DraftToken]] = {}  # from that output
        self._verifying: set[Sequence] = set()  # they have draft tokens in flight, so their lengths are unknown
        self.bitmasks: dict[Sequence, bytes] = {}  # see `Bitmasks`; for those of them that have a grammar
        self.num_draft_tokens = self.num_accepted_tokens = 0  # of all the steps that have ended

    def held_back(self) -> Collection[Sequence]:
        """The sequences that sit out a step planned while another is in flight, so that the rest can go on.

        A sequence with draft tokens in flight must wait, since its length is unknown. So must one that is to have
        drafts next, since they follow a token that the host has seen. If every sequence waits, no step runs without
        them and nothing is lost. Otherwise a sequence waits only if its drafts should gain more than the step it loses.
        """
        runs_drafter = self._output.runs_drafter_next
        if not (self._proposals or runs_drafter) or any(each.num_new_tokens > 1 for each in self._running):
            return self._verifying
        if runs_drafter:
            return set(self._running)
        drafting = {
            each: drafts for each, drafts in self._select(self._running).items() if each.num_output_placeholders
        }
        if len(everyone := self._verifying.union(drafting)) >= len(self._running):
            return everyone
        return self._verifying.union(
            sequence for sequence, drafts in drafting.items() if sum(each.accept_prob for each in drafts) > 1
        )

    def add_drafts(self, chunks: dict[Sequence, Chunk]) -> None:
        """Reserves rows for draft tokens in a step that only decodes, where the blocks for them can be spared.

        A draft token does not count as computed until it is accepted.
        """
        if not self._proposals or not all(chunk.num_samples and chunk.is_decode for chunk in chunks.values()):
            return
        for sequence, drafts in self._select(chunks).items():
            if not (chunk := chunks[sequence]).tokens:
                continue
            tokens, bitmasks = [draft.token for draft in drafts], []
            if grammar := sequence.grammar:
                bitmasks = [sequence.grammar_bitmask, *grammar.bitmasks_after(sequence.grammar_bitmask, tokens)]
                del tokens[len(bitmasks) - 1 :]
            end, spare = chunk.end + len(tokens), len(self._running) - 1
            if tokens and self._kv_cache.reserve_drafts(chunk.req_index, chunk.start, end, spare):
                chunks[sequence] = Chunk(chunk.req_index, chunk.start, end, chunk.tokens + tokens, 1 + len(tokens))
                self._verifying.add(sequence)
                if any(bitmasks):
                    self.bitmasks[sequence] = b"".join(each or b"\xff" * self._bitmask_bytes for each in bitmasks)

    def end_step(self, chunks: dict[Sequence, Chunk], output: ModelRunnerOutput) -> None:
        """Takes the proposals in a step's output, whose tokens the sequences have been given by now."""
        self._output, self._proposals = output, {}
        if self._verifying:
            for sequence, chunk in chunks.items():
                if chunk.num_samples > 1:
                    self._verifying.discard(sequence)
                    self.bitmasks.pop(sequence, None)
                    self.num_draft_tokens += chunk.num_samples - 1
                    self.num_accepted_tokens += len(chunk.accepted(output.tokens[chunk.req_index])) - 1
        for sequence, chunk in chunks.items() if output.drafts else ():
            if (drafts := output.drafts.get(chunk.req_index)) and not sequence.has_ended:
                self._proposals[sequence] = drafts[: sequence.max_length - len(sequence.tokens) - 1]

    def discard_steps(self) -> None:
        """Forgets the steps in flight."""
        self._verifying.clear()
        self.bitmasks.clear()

    def _select(self, decoding: Collection[Sequence]) -> dict[Sequence, list[DraftToken]]:
        proposals = {each: self._proposals.get(each, []) for each in decoding}
        return select_drafts(proposals, self._max_rows, self._output.fixed_rows)
