"""Proposes draft tokens from a sequence's own text: what followed its last n-gram before will likely follow again."""

from collections.abc import Iterator
from itertools import count, islice, pairwise

from ...protocol.generation import NO_TOKEN
from ..engine.step import FIXED_ROWS, DraftToken, SchedulerOutput
from ..kv_cache.allocation import ReqIndex

_LONG_MATCH = 8  # longer matches count as this long
_LEARNING_RATE = 1 / 8


class NgramProposer:
    """Follows the tokens of every request in a runner's batch, and proposes drafts while the batch is small."""

    fixed_rows, runs_drafter_next = FIXED_ROWS, False  # see `Proposer`

    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        self._tokens: dict[ReqIndex, list[int]] = {}
        self._indexes: dict[ReqIndex, NgramIndex] = {}  # made on first use, since a busy worker never drafts

    def on_launch(self, launch: object) -> None:
        """N-grams need nothing of a step but its samples."""

    def tokens_of(self, req_index: ReqIndex) -> list[int]:
        """A request's tokens so far. `propose` appends to this very list."""
        return self._tokens[req_index]

    def propose(self, step: SchedulerOutput, sampled: dict[ReqIndex, list[int]]) -> dict[ReqIndex, list[DraftToken]]:
        """The drafts for the step after this one. It must be given every step's samples, in order."""
        if not self._max_drafts:
            return {}
        for req_index in [*step.freed, *(new.req_index for new in step.new_requests)]:
            self._tokens.pop(req_index, None)
            self._indexes.pop(req_index, None)
        for new in step.new_requests:
            self._tokens[new.req_index] = new.request.prompt.tokens + new.request.generated
        drafts, spare_rows = {}, self._max_drafts + 1 - len(sampled)
        for chunk in step.chunks:
            if chunk.num_samples:
                accepted = chunk.accepted(sampled[chunk.req_index])
                # `NO_TOKEN` ends its request, but a draft model may read these tokens before the runner hears of that.
                self._tokens[chunk.req_index] += [0] if accepted[0] == NO_TOKEN else accepted
                if spare_rows > 0:
                    drafts[chunk.req_index] = list(islice(self._index(chunk.req_index).drafts(), spare_rows))
        return drafts

    def _index(self, req_index: ReqIndex) -> "NgramIndex":
        if req_index not in self._indexes:
            self._indexes[req_index] = NgramIndex(self._tokens[req_index])
        return self._indexes[req_index]


class NgramIndex:
    """Finds where a sequence's last two tokens came up before, and follows the text from there while it matches.

    It compares its first draft with every new token, whether or not that draft got a row. So it learns its own rate of
    acceptance at no cost to the model. Its time for each token does not grow with the sequence's length.
    """

    def __init__(self, tokens: list[int]) -> None:
        """Indexes `tokens`, which it keeps by reference: the caller appends each new token to that list."""
        self._tokens = tokens
        # For each pair of tokens, the position after its latest occurrence.
        self._after_pair: dict[tuple[int, ...], int] = dict(zip(pairwise(tokens[:-1]), count(2)))
        self._accept_probs = [matched / (matched + 4) for matched in range(_LONG_MATCH + 1)]  # by `_matched`
        self._source = 0  # the position that the next draft is copied from
        self._matched = 0  # how many tokens before that position equal the last ones seen
        self._seen = len(tokens)
        self._look_back()

    def drafts(self) -> Iterator[DraftToken]:
        """Yields nothing if no n-gram matches. Otherwise yields drafts endlessly, so the caller must set a limit."""
        while self._seen < len(self._tokens):
            self._see_next()
        accept_prob, period = 1.0, self._seen - self._source
        for ahead in count() if self._matched else ():
            accept_prob *= self._accept_probs[min(self._matched + ahead, _LONG_MATCH)]
            yield DraftToken(self._tokens[self._source + ahead % period], accept_prob)

    def _see_next(self) -> None:
        if matched := self._matched:
            hit = self._tokens[self._source] == self._tokens[self._seen]
            self._accept_probs[matched] += _LEARNING_RATE * (hit - self._accept_probs[matched])
            self._source, self._matched = self._source + 1, min(matched + 1, _LONG_MATCH) if hit else 0
        self._seen += 1
        self._look_back()

    def _look_back(self) -> None:
        """Records the last pair of tokens. If no match is being followed, starts one at that pair's earlier place."""
        tokens, seen = self._tokens, self._seen
        pair = tuple(tokens[max(seen - 2, 0) : seen])
        if not self._matched and (source := self._after_pair.get(pair)):
            longest = min(source, _LONG_MATCH)
            differences = (back for back in range(longest) if tokens[source - 1 - back] != tokens[seen - 1 - back])
            self._source, self._matched = source, next(differences, longest)
        self._after_pair[pair] = seen
