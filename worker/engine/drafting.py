"""Decides which of the runner's proposed draft tokens are worth a row in the next step.

A draft token is only ever compared with a sample, so a rejected one costs time and nothing else.
"""

from collections.abc import Mapping
from typing import TypeVar

from .restrictions import BUDGET_MARGIN_TOKENS
from .step import DraftToken

Key = TypeVar("Key")

_FIXED_ROWS = 4  # reading the weights takes a step about as long as computing this many rows
_MAX_DRAFTS = BUDGET_MARGIN_TOKENS - 1  # for one sequence, so that no step leaps over the end of a thinking budget


def select_drafts(proposals: Mapping[Key, list[DraftToken]], max_rows: int) -> dict[Key, list[DraftToken]]:
    """Picks draft tokens, likeliest first, for as long as each should raise the step's tokens per second.

    `proposals` has an entry for every sequence in the step, each of which takes one row already.
    """
    rows = len(proposals)
    candidates = [(key, draft) for key, drafts in proposals.items() for draft in drafts[:_MAX_DRAFTS]]
    candidates.sort(key=lambda each: -each[1].accept_prob)  # stable, so one sequence's stay in order
    selected: dict[Key, list[DraftToken]] = {}
    expected_tokens = float(rows)
    for key, draft in candidates[: max(max_rows - rows, 0)]:
        if draft.accept_prob <= expected_tokens / (_FIXED_ROWS + rows):
            break
        selected.setdefault(key, []).append(draft)
        expected_tokens, rows = expected_tokens + draft.accept_prob, rows + 1
    return selected
