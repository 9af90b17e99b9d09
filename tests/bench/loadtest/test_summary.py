"""The figures and warnings that a load test computes from its records."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenyard.bench.client import Server
from tokenyard.bench.loadtest.coordinator import StageState
from tokenyard.bench.loadtest.records import ClientReport, Host, Record
from tokenyard.bench.loadtest.summary import summarize
from tokenyard.bench.loadtest.terminal import percent
from tokenyard.bench.loadtest.traffic import Load, Stage, Synthetic
from tokenyard.bench.pages.load_test import load_test_page

IDLE = ClientReport(cpu_share=0.1, clock_error_ms=0)


def record(ttft_s=1.0, tpot_s=0.1, tokens=3, due_s=0.0, late_s=0.0, client=0):
    arrivals_s = [due_s + ttft_s + tpot_s * token for token in range(tokens)]
    return Record(client, 0, 0, due_s, late_s, arrivals_s[-1], None, arrivals_s, 10, tokens, 5)


def failure(cause="broken"):
    return Record(0, 0, 0, due_s=0, late_s=0, ended_s=0.001, failure=cause)


def summary(records, reports=(IDLE,), **targets_ms):
    state = StageState(Stage("url", Synthetic(), Load(1), seed=0), records, reports=dict(enumerate(reports)))
    hosts = [Host(f"host-{number}", number) for number in range(len(reports))]
    return summarize([state], [Server("url", "model", False)], hosts, targets_ms)


def test_figures_are_of_the_completed_requests_over_the_whole_stage():
    [stage] = summary([record(1, 0.5, 3), record(2, 1, 5, due_s=4), failure()]).stages
    assert (stage.completed, stage.failed, stage.failures, stage.duration_s) == (2, 1, {"broken": 1}, 10)
    assert (stage.requests_per_s, stage.output_tokens_per_s, stage.cached_share) == (0.2, 0.8, 0.5)
    assert (stage.ttft_ms.mean, stage.tpot_ms.mean, stage.itl_ms.p50, stage.e2el_ms.max) == (1500, 750, 1000, 6000)


@given(st.lists(st.tuples(st.floats(0.001, 100), st.integers(0, 2)), min_size=1, max_size=30))
def test_percentiles_are_those_of_all_requests_whichever_client_sent_them(sent):
    [stage] = summary([record(ttft_s, client=client) for ttft_s, client in sent], [IDLE] * 3).stages
    expected_ms = np.percentile([1000 * ttft_s for ttft_s, _ in sent], [50, 90, 99])
    assert [stage.ttft_ms.p50, stage.ttft_ms.p90, stage.ttft_ms.p99] == pytest.approx(expected_ms)


def test_a_good_request_completes_and_meets_every_target():
    good = [record(0.4, 0.04), record(0.4, tokens=1)]
    [stage] = summary([*good, record(2, 0.04, tokens=1), record(0.4, 0.06), failure()], ttft=500, tpot=50).stages
    assert (stage.good_share, stage.goodput_per_s) == (2 / 5, 2 / 2)


def test_a_share_reads_as_all_only_if_it_is():
    assert [percent(share) for share in (0.99999, 1, 0.29, None)] == ["99.9%", "100.0%", "29.0%", "n/a"]


@pytest.mark.parametrize(
    ("records", "reports", "sign"),
    [
        ([record()], [IDLE, ClientReport(cpu_share=0.95)], "used 95% of a core"),
        ([record(ttft_s=1, late_s=0.3)], [IDLE], "sent requests 300 ms late"),
    ],
)
def test_a_client_that_cannot_keep_up_is_called_a_bottleneck(records, reports, sign):
    [warning] = summary(records, reports).warnings
    assert f"the client is a bottleneck: it {sign}" in warning


@pytest.mark.parametrize("sent", [record(ttft_s=0.005, late_s=0.002), record(ttft_s=10, late_s=0.05)])
def test_lateness_that_changes_no_figure_causes_no_warning(sent):
    assert not summary([sent]).warnings


@pytest.mark.parametrize("records", [[], [failure()], [record(0, 0, tokens=1, due_s=1)], [record(1e5, 1e-9)]])
def test_a_stage_with_little_to_show_still_has_a_page(records):
    assert f"{len(records)} requests in" in load_test_page(summary(records, ttft=1))


def test_a_long_tests_page_stays_small():
    assert len(load_test_page(summary([record(due_s=number / 10) for number in range(10_000)]))) < 100_000
