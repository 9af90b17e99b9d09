"""The two orders in which a load test runs its stages: a list, or a search that follows the results."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from .coordinator import StageState
from .rate_search import RateSearch, SearchResult, Trial
from .summary import is_good
from .traffic import Stage


class FixedSchedule:
    """Stages that are known from the start."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.num_stages: int | None = len(stages)
        self._stages = stages

    def next_stage(self, done: Sequence[StageState]) -> Stage | None:
        return self._stages[len(done)] if len(done) < len(self._stages) else None


class SearchSchedule:
    """One stage, repeated at each rate that a search asks for."""

    num_stages: int | None = None

    def __init__(self, search: RateSearch, stage: Stage, targets_ms: Mapping[str, float]) -> None:
        self._search, self._stage, self._targets_ms = search, stage, targets_ms

    def next_stage(self, done: Sequence[StageState]) -> Stage | None:
        rate = self._search.next_rate(self._trials(done))
        return None if rate is None else replace(self._stage, load=replace(self._stage.load, request_rate=rate))

    def result(self, done: Sequence[StageState]) -> SearchResult:
        return self._search.result(self._trials(done))

    def _trials(self, done: Sequence[StageState]) -> list[Trial]:
        return [
            Trial(rate, sum(is_good(each, self._targets_ms) for each in state.records) / max(len(state.records), 1))
            for state in done
            if (rate := state.stage.load.request_rate)
        ]
