"""The default policy beside the others. The time is virtual, so the figures are the same on any machine."""

import pytest

from tests.bench.replay.traces import conversations, documents, hot_prefix, no_sharing
from tokenyard.bench.replay.figures import summarize
from tokenyard.bench.replay.fleet import run
from tokenyard.bench.replay.settings import Setup
from tokenyard.worker.runner.simulated_timing import Timing


def figures(trace, policy="default", workers=4, **setup):
    return summarize(run(trace, policy, Setup(workers, **setup)))


def test_the_default_policy_beats_the_other_three_on_conversations():
    trace = conversations(300, per_s=12)
    ours = figures(trace)
    for policy in "round-robin", "least-loaded", "dynamo":
        theirs = figures(trace, policy)
        assert ours.ttft_mean_s < theirs.ttft_mean_s
        assert ours.tpot_mean_s <= theirs.tpot_mean_s


@pytest.mark.parametrize(
    ("make", "requests", "per_s"),
    [(hot_prefix, 150, 4), (hot_prefix, 600, 20), (no_sharing, 100, 2), (no_sharing, 600, 11)],
)
def test_the_default_policy_keeps_up_with_least_loaded_where_the_cache_is_no_guide(make, requests, per_s):
    trace = make(requests, per_s)
    ours, theirs = figures(trace), figures(trace, "least-loaded")
    assert ours.ttft_mean_s <= 1.05 * theirs.ttft_mean_s
    assert ours.tpot_mean_s <= 1.05 * theirs.tpot_mean_s


def test_a_host_tier_shortens_the_wait_where_documents_outgrow_the_pools():
    trace, timing = documents(150, per_s=8, total=30), Timing(kv_tokens=32_000)
    ours, theirs = (figures(trace, policy, timing=timing, host_tokens=128_000) for policy in ("default", "dynamo"))
    assert ours.ttft_mean_s < 0.7 * figures(trace, timing=timing).ttft_mean_s
    assert ours.ttft_mean_s < theirs.ttft_mean_s


@pytest.mark.parametrize("link_bytes_per_s", [50e9, 0.05e9], ids=["fast link", "slow link"])
def test_auto_is_nearer_the_better_of_always_and_never(link_bytes_per_s):
    trace, setup = no_sharing(120, per_s=5), {"timing": Timing(fetch_bytes_per_s=link_bytes_per_s)}
    auto, *fixed = (
        figures(trace, workers=2, prefill_workers=2, disaggregate=mode, **setup).tpot_mean_s
        for mode in ("auto", "always", "never")
    )
    assert auto - min(fixed) < (max(fixed) - min(fixed)) / 4
