"""Applies a request's `Restrictions`: its allowed tokens, its bad words and its budget for reasoning."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from ...protocol.generation import Restrictions, ThinkingBudget

Allowed: TypeAlias = npt.NDArray[np.bool_]
"""[vocab_size]: whether each token may come next."""

BUDGET_MARGIN_TOKENS = 256
"""A budget's masks begin this far before its end, which is further than steps in flight and their drafts can reach."""


class Restrictor:
    """Says which tokens may come next. That follows from the tokens generated so far, and from nothing else."""

    def __init__(
        self, restrictions: Restrictions, generated: list[int], vocab_size: int, decode: Callable[[list[int]], str]
    ) -> None:
        self.generated = generated.copy()
        self._vocab_size = vocab_size
        self._decode = decode
        self._budget = restrictions.thinking  # None once the reasoning is known to be over
        self._allowed: Allowed | None = None
        if restrictions.allowed_tokens is not None or restrictions.bad_words:
            self._allowed = np.full(vocab_size, restrictions.allowed_tokens is None)
            self._allowed[restrictions.allowed_tokens or []] = True
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in restrictions.bad_words:
            self._banned_after[tuple(prefix)].append(last)
        self._prefix_lengths = set(map(len, self._banned_after))

    @property
    def dormant(self) -> bool:
        """Whether every token is allowed for a good while yet, so that the sequence can run as a free one does."""
        budget = self._budget
        near_end = budget is not None and len(self.generated) + BUDGET_MARGIN_TOKENS >= budget.max_tokens
        return self._allowed is None and not near_end

    def fork(self) -> "Restrictor":
        """A copy to try draft tokens on."""
        fork = copy.copy(self)
        fork.generated = self.generated.copy()
        return fork

    def narrow(self, grammatical: Allowed | None) -> Allowed | None:
        """Of the tokens that a grammar allows next, those that are allowed here too. None stands for every token.

        Reasoning that is over its budget is closed whatever else is banned, but it waits for the grammar, which may
        need a character to be finished first.
        """
        forced = self._closing_token(self._budget) if self._budget else None
        if forced is not None and (grammatical is None or grammatical[forced]):
            return np.equal(np.arange(self._vocab_size), forced)
        if self._allowed is None:
            return grammatical
        allowed = self._allowed.copy() if grammatical is None else self._allowed & grammatical
        for length in self._prefix_lengths:
            allowed[self._banned_after.get(tuple(self._last(length)), [])] = False
        return allowed

    def _closing_token(self, budget: ThinkingBudget) -> int | None:
        """The next token of the closing tag, if the answer is still in its reasoning and has spent its budget."""
        if len(self.generated) < budget.max_tokens:
            return None
        text = self._decode(self.generated).lstrip()
        if not text.startswith(budget.opening) or any(end in text for end in budget.ends):
            if not budget.opening.startswith(text):  # or the reasoning may yet begin
                self._budget = None
            return None
        written = max(count for count in range(len(budget.closing)) if self._last(count) == budget.closing[:count])
        return budget.closing[written]

    def _last(self, count: int) -> list[int]:
        return self.generated[-count:] if count else []
