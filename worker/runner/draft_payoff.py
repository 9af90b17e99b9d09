"""Decides whether running a draft model pays, from the worker's own measurements. The times are passed in."""

from bisect import bisect
from collections import deque
from collections.abc import Iterable
from statistics import fmean, median

from ..engine.perf_stats import MovingRatio
from ..engine.step import FIXED_ROWS
from .draft_cache import Outcome

PROBE_SHARE = 0.02
"""While drafts do not pay, this share of the served model's time may go on finding out whether they would again."""

_CONFIDENCE_EDGES = 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 0.97
_PRIOR_ACCEPTANCE = 0.6
_PRIOR_OUTCOMES = 2  # the first estimate of a rate weighs as much as this many outcomes
_PRIOR_VARIATION = 2.0  # the weight of `FIXED_ROWS` in the fit, as a sum of squared differences in rows
_OUTLIER = 3  # a step that takes this many times the median was compiling, or was not given the cores
_LEAST_ROW_SHARE = 1 / 100  # of a step's time
_LEAST_EXPECTED_TOKENS = 128  # an answer is expected to go on for this long, or for as long again as it has


class _Rate:
    """The share of recent outcomes that were right: the mean at first, and then a moving one."""

    def __init__(self, prior: float, memory: int) -> None:
        self.value, self._count, self._memory = prior, _PRIOR_OUTCOMES, memory

    def add(self, was_right: bool) -> None:
        self._count = min(self._count + 1, self._memory)
        self.value += (was_right - self.value) / self._count


class Acceptance:
    """Learns how often the draft model's guesses are right: in all, and by its confidence in them."""

    def __init__(self) -> None:
        self._overall = _Rate(_PRIOR_ACCEPTANCE, memory=12)
        self._by_confidence = [_Rate(edge, memory=48) for edge in (*_CONFIDENCE_EDGES, 0.99)]

    @property
    def rate(self) -> float:
        """The probability that a guess will be right, before its confidence is known."""
        return self._overall.value

    def of(self, confidence: float) -> float:
        """The probability that a guess made with this confidence is right."""
        return self._by_confidence[bisect(_CONFIDENCE_EDGES, confidence)].value

    def add(self, outcomes: Iterable[Outcome]) -> None:
        for confidence, was_right in outcomes:
            self._overall.add(was_right)
            self._by_confidence[bisect(_CONFIDENCE_EDGES, confidence)].add(was_right)


class StepCost:
    """The time of the served model's small steps, as a line through the recent ones: `fixed_s + rows * row_s`."""

    def __init__(self) -> None:
        self._steps: deque[tuple[int, float]] = deque(maxlen=64)
        self.fixed_s = self.row_s = 0.0

    def add(self, rows: int, duration_s: float) -> None:
        """Fits the line anew. Where the steps have all had as many rows, its slope follows from `FIXED_ROWS`."""
        self._steps.append((rows, duration_s))
        longest_s = _OUTLIER * median([each for _, each in self._steps])
        counts, times_s = zip(*[step for step in self._steps if step[1] <= longest_s], strict=True)
        mean_rows, mean_s = fmean(counts), fmean(times_s)
        variation = sum([(count - mean_rows) ** 2 for count in counts])
        covariation = sum([(count - mean_rows) * each for count, each in zip(counts, times_s, strict=True)])
        prior_s = mean_s / (FIXED_ROWS + mean_rows)
        slope_s = (covariation + _PRIOR_VARIATION * prior_s) / (variation + _PRIOR_VARIATION)
        self.row_s = min(max(slope_s, _LEAST_ROW_SHARE * mean_s), mean_s / mean_rows)
        self.fixed_s = mean_s - mean_rows * self.row_s

    def duration_s(self, rows: int) -> float:
        return self.fixed_s + rows * self.row_s


class Payoff:
    """Weighs the tokens that a pass of the draft model should add against the time that it and their rows take."""

    def __init__(self) -> None:
        self.acceptance = Acceptance()
        self._step = StepCost()
        self._passes_s: deque[float] = deque(maxlen=5)
        self._reading_s = MovingRatio()  # for each token, in catching up
        self._allowance_s = 0.0  # the time that probes may take: `grant` adds to it, and `charge` takes from it

    @property
    def fixed_rows(self) -> float:
        """See `ModelRunnerOutput`. The draft model's time counts as fixed, since it is spent before rows are chosen."""
        return (self._step.fixed_s + self._pass_s) / self._step.row_s if self._step.row_s else FIXED_ROWS

    @property
    def _pass_s(self) -> float:
        return median(self._passes_s) if self._passes_s else 0.0

    def record_step(self, rows: int, duration_s: float) -> None:
        """Records the time of a served model's step that only decodes, and is small enough to have drafts."""
        self._step.add(rows, duration_s)

    def record_pass(self, duration_s: float) -> None:
        self._passes_s.append(duration_s)

    def record_reading(self, tokens: int, duration_s: float) -> None:
        self._reading_s.add(duration_s, tokens)

    def pays(self, sequences: int) -> bool:
        """Whether to guess a first token for each sequence in a step."""
        return self.is_worth_a_pass([1.0] * sequences, sequences, sequences, passes=0)

    def is_worth_a_pass(self, chances: list[float], expected_tokens: float, rows: int, passes: int) -> bool:
        """Whether one more guess for some sequences should raise the tokens per second of the step to come.

        `chances` has, for each sequence, the probability that its guesses so far are all right. Without the new
        guesses, the step has `rows` rows, should yield `expected_tokens`, and has cost `passes` of the draft model.
        """
        gain, cost_s = self.acceptance.rate * sum(chances), self._pass_s + len(chances) * self._step.row_s
        return gain * (self._step.duration_s(rows) + passes * self._pass_s) > expected_tokens * cost_s

    def is_worth_reading(self, unread: int, generated: int, left: int, sequences: int) -> bool:
        """Whether drafts should, before a sequence ends, save more time than the draft model takes to prefill it."""
        cost_s = self._pass_s + sequences * self._step.row_s
        saving_s = (self.acceptance.rate * self._step.duration_s(sequences) - cost_s) / sequences
        return self._time_to_read_s(unread) < saving_s * min(left, max(generated, _LEAST_EXPECTED_TOKENS))

    def grant(self, duration_s: float) -> None:
        """Allows probes `PROBE_SHARE` of the time of a served model's step, after which nothing was drafted."""
        self._allowance_s += PROBE_SHARE * duration_s

    def can_probe(self, unread: int) -> bool:
        return self._time_to_read_s(unread) + self._pass_s <= self._allowance_s

    def charge(self, duration_s: float) -> None:
        """Records time that the draft model has spent. No probe runs until grants have made up for it."""
        self._allowance_s -= duration_s

    def record_drafts(self, outcomes: list[Outcome]) -> None:
        """Records how a sequence's guesses fared. If the first was right and drafts pay, the charges are forgiven."""
        self.acceptance.add(outcomes)
        if outcomes and outcomes[0].was_right and self.pays(1):
            self._allowance_s = max(self._allowance_s, 0)

    def _time_to_read_s(self, tokens: int) -> float:
        return tokens * (self._reading_s.value or 0)
