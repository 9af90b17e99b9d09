"""Computes a load test's figures. Each comes from all the clients' records pooled, never from their own figures."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct

from ..client import Server
from .coordinator import StageState
from .rate_search import SearchResult
from .records import ClientReport, Host, Record
from .traffic import Load

BUSY_CPU_SHARE = 0.8
LATE_MS = 20.0
LATE_SHARE = 0.1  # of the time to first token, which includes it


class Distribution(Struct, frozen=True):
    """The mean and percentiles of one latency, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class StageResult(Struct, frozen=True):
    """The figures of one stage. Tokens and latencies count completed requests only."""

    url: str
    load: Load
    seed: int
    completed: int
    failed: int
    failures: dict[str, int]  # by cause, the commonest first
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    goodput_per_s: float | None
    good_share: float | None  # of all requests, so a failure counts against it
    prompt_tokens: int | None
    output_tokens: int
    cached_tokens: int | None
    ttft_ms: Distribution | None
    tpot_ms: Distribution | None
    itl_ms: Distribution | None
    e2el_ms: Distribution | None
    late_ms: Distribution | None
    clients: list[ClientReport]
    records: list[Record]

    @property
    def cached_share(self) -> float | None:
        return (
            self.cached_tokens / self.prompt_tokens if self.cached_tokens is not None and self.prompt_tokens else None
        )


class LoadTest(Struct, frozen=True):
    """All the results of a load test, as written to the JSON."""

    traffic: str
    targets_ms: dict[str, float]
    servers: list[Server]
    clients: list[Host]
    completed: int
    failed: int
    whole: bool  # false if it was interrupted or lost a client
    warnings: list[str]
    stages: list[StageResult]
    search: SearchResult | None = None  # under --find-max-rate

    @property
    def succeeded(self) -> bool:
        """Whether it ran to its end with no failure. A search overloads on purpose, so it need only find a rate."""
        return self.whole and (self.search.max_rate is not None if self.search else not self.failed)

    def label(self, stage: StageResult) -> str:
        """A stage's name: its load, with its server and seed where those are needed to tell it from the others."""
        parts = [str(stage.load)]
        if len(self.servers) > 1:
            parts.append(stage.url)
        if len({each.seed for each in self.stages}) > 1:
            parts.append(f"seed {stage.seed}")
        return ", ".join(parts)


def summarize(
    stage_states: Sequence[StageState], servers: list[Server], hosts: list[Host], targets_ms: dict[str, float]
) -> LoadTest:
    stages = [_summarize_stage(state, len(hosts), targets_ms) for state in stage_states]
    whole = all(report.cpu_share is not None for stage in stages for report in stage.clients)
    completed, failed = sum(stage.completed for stage in stages), sum(stage.failed for stage in stages)
    test = LoadTest(
        str(stage_states[0].stage.traffic), targets_ms, servers, hosts, completed, failed, whole, [], stages
    )
    test.warnings.extend(f"At {test.label(stage)}: {each}" for stage in stages for each in _warnings(stage, hosts))
    return test


def is_good(record: Record, targets_ms: Mapping[str, float]) -> bool:
    """Whether a request completed within every target. An answer of one token meets any target for `tpot`."""
    times_s = {"ttft": record.ttft_s, "tpot": record.tpot_s or 0, "e2el": record.e2el_s}
    return record.failure is None and all(1000 * times_s[name] <= most_ms for name, most_ms in targets_ms.items())


def distribution_ms(times_s: Iterable[float | None]) -> Distribution | None:
    times_ms = 1000 * np.fromiter((time_s for time_s in times_s if time_s is not None), float)
    if not times_ms.size:
        return None
    return Distribution(float(times_ms.mean()), *np.percentile(times_ms, [50, 90, 99, 100]).tolist())


def _summarize_stage(state: StageState, clients: int, targets_ms: Mapping[str, float]) -> StageResult:
    records = sorted(state.records, key=lambda record: (record.due_s, record.session))
    completed = [record for record in records if record.failure is None]
    duration_s = max((record.ended_s for record in records), default=0.0)
    output_tokens = sum(record.output_tokens for record in completed)
    good = sum(is_good(record, targets_ms) for record in records)

    def per_s(count: int) -> float:
        return count / duration_s if count else 0.0

    return StageResult(
        url=state.stage.url,
        load=state.stage.load,
        seed=state.stage.seed,
        completed=len(completed),
        failed=len(records) - len(completed),
        failures=dict(Counter(record.failure for record in records if record.failure is not None).most_common()),
        duration_s=duration_s,
        requests_per_s=per_s(len(completed)),
        output_tokens_per_s=per_s(output_tokens),
        goodput_per_s=per_s(good) if targets_ms else None,
        good_share=good / len(records) if targets_ms and records else None,
        prompt_tokens=_total(record.prompt_tokens for record in completed),
        output_tokens=output_tokens,
        cached_tokens=_total(record.cached_tokens for record in completed),
        ttft_ms=distribution_ms(record.ttft_s for record in completed),
        tpot_ms=distribution_ms(record.tpot_s for record in completed),
        itl_ms=distribution_ms(gap_s for record in completed for gap_s in record.gaps_s),
        e2el_ms=distribution_ms(record.e2el_s for record in completed),
        late_ms=distribution_ms(record.late_s for record in records),
        clients=[state.reports.get(number, ClientReport()) for number in range(clients)],
        records=records,
    )


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _warnings(stage: StageResult, hosts: Sequence[Host]) -> Iterator[str]:
    for number, report in enumerate(stage.clients):
        if report.lost:
            yield f"client {number}, on {hosts[number].host}, stopped short: {report.lost}. Its share is incomplete."
    if ClientReport() in stage.clients:
        yield "the test was interrupted. Requests that were still open are left out, which flatters the latencies."
    signs = []
    if (cpu_share := max(report.cpu_share or 0 for report in stage.clients)) > BUSY_CPU_SHARE:
        signs.append(f"used {cpu_share:.0%} of a core")
    if stage.late_ms and stage.ttft_ms and stage.late_ms.p99 > max(LATE_MS, LATE_SHARE * stage.ttft_ms.p99):
        signs.append(f"sent requests {stage.late_ms.p99:,.0f} ms late (p99)")
    if signs:
        yield (
            f"the client is a bottleneck: it {' and '.join(signs)}, so the server may be faster than it looks. "
            "Raise --clients, on idle cores or other machines."
        )
